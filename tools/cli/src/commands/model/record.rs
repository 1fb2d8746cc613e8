//! `manx model record`

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use manx_model::stream::valgrind;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};

use super::Draft;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to write the trace
    #[arg(long, short, value_name = "FILE", default_value = "manx.trace")]
    output: PathBuf,
    /// Leave out this many instructions first, such as the program's start
    #[arg(long, value_name = "N", default_value_t = 0)]
    skip: u64,
    /// End the program after recording this many
    #[arg(long, value_name = "N", default_value_t = 100_000_000)]
    instructions: u64,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The program keeps its streams, so this reports on standard error.
pub fn run(Options { output, skip, instructions, command }: &Options) -> Result<()> {
    let draft = Draft::new(output)?;
    let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
    fcntl(&writer, FcntlArg::F_SETFD(FdFlag::empty()))?;
    let mut valgrind = Command::new("valgrind");
    valgrind.args(valgrind::ARGUMENTS).arg(format!("--log-fd={}", writer.as_raw_fd())).arg("--");
    let mut child = match valgrind.args(command).spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("recording needs valgrind; please install it")
        }
        started => started.context("cannot run valgrind")?,
    };
    drop(writer);
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{human_pos} instructions")?);
    let (log, end) =
        (BufReader::with_capacity(1 << 16, File::from(reader)), skip.saturating_add(*instructions));
    let seen =
        valgrind::convert(log, &draft.output.file, *skip..end, |seen| bar.set_position(seen));
    bar.finish_and_clear();
    let is_cut_short = !seen.as_ref().is_ok_and(|&seen| seen <= end);
    if is_cut_short {
        child.kill()?;
    }
    let (status, seen) = (child.wait()?, seen.context("cannot write the trace")?.min(end));
    if seen <= *skip {
        bail!(
            "there is nothing to record: the program ended after {seen} instructions, with {status}"
        );
    }
    draft.keep_text("")?;
    let ending =
        if is_cut_short { "was ended there".into() } else { format!("ended with {status}") };
    let recorded = seen - skip;
    eprintln!("recorded {recorded} instructions in {}; the program {ending}", output.display());
    Ok(())
}
