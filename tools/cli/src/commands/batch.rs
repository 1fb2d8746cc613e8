//! `manx batch`

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use manx_host::batch::{BatchError, BatchJob};

// A shell's conventions for a command that did not run or that a signal ended.
pub(super) const OWN_FAILURE: u8 = 125;
pub(super) const CANNOT_EXECUTE: u8 = 126;
pub(super) const NOT_FOUND: u8 = 127;
const SIGNALLED: i32 = 128;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Do not warn when the job can yield only to some work
    #[arg(long, short)]
    quiet: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(options: Options) -> ExitCode {
    let job = BatchJob::prepare(Path::new("/"));
    if let Some(limitation) = job.limitation().filter(|_| !options.quiet) {
        eprintln!("manx batch: {limitation}.");
    }
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    ExitCode::from(match job.run(command) {
        Ok(status) => {
            let code = status.code().or(status.signal().map(|signal| SIGNALLED + signal));
            code.and_then(|code| code.try_into().ok()).unwrap_or(OWN_FAILURE)
        }
        Err(error) => {
            eprintln!("manx batch: {error}");
            match error {
                BatchError::Start { cause, .. } if cause.kind() == ErrorKind::NotFound => NOT_FOUND,
                BatchError::Start { .. } => CANNOT_EXECUTE,
                BatchError::Wait(_) => OWN_FAILURE,
            }
        }
    })
}
