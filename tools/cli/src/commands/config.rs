//! `manx config`

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use faas_config::Config;
use faas_server::check;
use manx_agent::{daemon, journal};
use serde::Serialize;

use crate::client::output;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Say what a server or an agent would refuse in a file, and change nothing
    Check {
        /// [default: /etc/manx/manx.toml]
        file: Option<PathBuf>,
        /// The same as FILE
        #[arg(long, value_name = "FILE", conflicts_with = "file")]
        config: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Judge cores and workloads by the files under DIR
        #[arg(long, value_name = "DIR", default_value = "/", value_parser = super::folder)]
        sysroot: PathBuf,
    },
}

#[derive(Serialize)]
struct Verdict {
    problems: Vec<String>,
    notes: Vec<String>,
}

fn judge(file: &Path, sysroot: &Path) -> Verdict {
    let config = match Config::read(file) {
        Ok(config) => config,
        Err(error) => return Verdict { problems: vec![error.to_string()], notes: Vec::new() },
    };
    let mut verdict = Verdict { problems: check::problems(&config), notes: Vec::new() };
    match daemon::dry_run(config.of_agent(), sysroot, Path::new(journal::SYSTEM_FOLDER)) {
        Ok(rehearsal) => {
            let absent = rehearsal.status.absent.iter();
            verdict.notes.extend(absent.map(|rule| format!("nothing matches {rule} at present")));
            verdict.notes.extend(rehearsal.status.warnings);
        }
        Err(error) => verdict.problems.push(error.to_string()),
    }
    verdict
}

pub fn run(Command::Check { file, config, json, sysroot }: Command) -> Result<()> {
    let file = file.or(config).unwrap_or_else(|| super::SYSTEM_CONFIG.into());
    let verdict = judge(&file, &sysroot);
    output::either(json, &verdict, || {
        let notes = verdict.notes.iter().map(|note| format!("note: {note}"));
        let fine = verdict.problems.is_empty().then(|| format!("ok: {}", file.display()));
        notes.chain(fine).collect()
    })?;
    ensure!(verdict.problems.is_empty(), "{}", verdict.problems.join("\nerror: "));
    Ok(())
}
