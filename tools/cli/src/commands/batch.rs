//! `manx batch`

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};

use indicatif::HumanBytes;
use manx_host::batch::{BatchError, BatchJob, JobName, Losses, Usage};

// A shell's conventions for a command that did not run or that a signal ended.
pub(super) const OWN_FAILURE: u8 = 125;
pub(super) const CANNOT_EXECUTE: u8 = 126;
pub(super) const NOT_FOUND: u8 = 127;
const SIGNALLED: i32 = 128;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The job's name in `manx job`, `manx status` and `manx top` [default: batch-PID]
    #[arg(long)]
    name: Option<JobName>,
    /// Print no warnings, and no last line of what the job used
    #[arg(long, short)]
    quiet: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(options: Options) -> ExitCode {
    ExitCode::from(match run_job(options) {
        Ok(status) => {
            let code = status.code().or(status.signal().map(|signal| SIGNALLED + signal));
            code.and_then(|code| code.try_into().ok()).unwrap_or(OWN_FAILURE)
        }
        Err(error) => {
            say(&error.to_string());
            match error {
                BatchError::Start { cause, .. } if cause.kind() == ErrorKind::NotFound => NOT_FOUND,
                BatchError::Start { .. } => CANNOT_EXECUTE,
                _ => OWN_FAILURE,
            }
        }
    })
}

fn run_job(options: Options) -> Result<ExitStatus, BatchError> {
    let job = BatchJob::prepare(Path::new("/"), options.name)?;
    if !options.quiet {
        job.limitations().iter().for_each(|limitation| say(&format!("{limitation}.")));
    }
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    let (status, usage) = job.run(command)?;
    if !options.quiet {
        say(&last_line(job.name(), &usage));
    }
    Ok(status)
}

/// A closed standard error must not change the exit status.
fn say(text: &str) {
    let _ = io::stderr().write_all(format!("manx batch: {text}\n").as_bytes());
}

fn last_line(name: &str, usage: &Usage) -> String {
    let Losses { slowed_seconds, frozen_seconds, killed_because } = &usage.losses;
    let mut line = format!(
        "{name} ran for {:.1} s, used {:.1} s of CPU and {} of memory, read {} and wrote {}.",
        usage.wall.as_secs_f64(),
        usage.cpu.as_secs_f64(),
        HumanBytes(usage.peak_memory_bytes),
        HumanBytes(usage.read_bytes),
        HumanBytes(usage.written_bytes),
    );
    if slowed_seconds + frozen_seconds > 0.0 {
        line += &format!(
            " The guard slowed it for {slowed_seconds:.1} s and froze it for {frozen_seconds:.1} s."
        );
    } else {
        line += " It lost no time to the guard.";
    }
    if let Some(reason) = killed_because {
        line += &format!(" It was killed because {reason}.");
    }
    line
}
