//! `manx completions` and `manx manual`, both made from the command's own definition.

mod reference;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap_complete::Shell;

#[derive(Debug, clap::Args)]
pub struct CompletionOptions {
    shell: Shell,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to write manx.1 and a page for each command
    #[arg(value_name = "DIR", value_parser = super::folder)]
    folder: PathBuf,
    /// Write the reference pages of docs/reference instead, in Markdown
    #[arg(long)]
    markdown: bool,
}

pub fn completions(mut command: clap::Command, options: &CompletionOptions) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, "manx", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub fn pages(command: clap::Command, Options { folder, markdown }: &Options) -> Result<()> {
    let written = if *markdown {
        reference::write(command, folder)
    } else {
        clap_mangen::generate_to(command, folder)
    };
    written.with_context(|| format!("cannot write to {}", folder.display()))
}
