//! Runs one command on harvested cycles, with no daemon.
//!
//! The launcher, which is the process that the user started, makes the job's groups and forks a
//! keeper, which starts the command. Each of the two ends the job if the other is killed.

pub mod attributes;
mod channel;
mod escapes;
mod group;
mod job;
mod keeper;
mod limits;
mod processes;
mod setup;
mod signals;
mod usage;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::str::FromStr;

use nix::poll::PollTimeout;
use nix::sys::signalfd::SignalFd;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork};

pub use self::attributes::{Losses, is_paused, record_losses};
use self::channel::{Channel, ToKeeper, ToLauncher};
pub use self::group::Group;
pub use self::job::{GROUP_PREFIX, Job, JobState, JobStatus, PauseError};
pub use self::setup::Limitation;
use self::setup::OwnedJob;
pub use self::usage::Usage;

const MAX_NAME_BYTES: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum BatchError {
    #[error("a job named {0:?} is running already; choose another name")]
    NameTaken(String),
    #[error("cannot run {program:?}: {cause}")]
    Start { program: OsString, cause: io::Error },
    #[error("cannot start the job's keeper: {0}")]
    NoKeeper(io::Error),
    #[error("the job's keeper was killed, and the job with it")]
    KeeperKilled,
}

/// A name that a user may give a job.
#[derive(Clone, Debug)]
pub struct JobName(String);

impl FromStr for JobName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
        let starts_well = text.starts_with(|letter: char| letter.is_ascii_alphanumeric());
        if !starts_well || text.len() > MAX_NAME_BYTES || !text.chars().all(is_allowed) {
            return Err(format!(
                "a name is up to {MAX_NAME_BYTES} letters, digits, dots, dashes and underscores, \
                 and starts with a letter or a digit"
            ));
        }
        if text.strip_prefix("batch-").is_some_and(|rest| rest.parse::<u64>().is_ok()) {
            return Err("batch-NUMBER is kept for jobs that are given no name".into());
        }
        Ok(Self(text.into()))
    }
}

/// A job that is ready to start. It forks and takes over signals, so the process must have one
/// thread.
#[derive(Debug)]
pub struct BatchJob {
    name: String,
    owned: Option<OwnedJob>,
    limitations: Vec<Limitation>,
    signals: SignalFd,
}

impl BatchJob {
    pub fn prepare(sysroot: &Path, name: Option<JobName>) -> Result<Self, BatchError> {
        let signals = signals::take_over().map_err(BatchError::NoKeeper)?;
        let mut limitations = Vec::new();
        let owned = setup::create(sysroot, name.as_ref(), &mut limitations)?;
        let name = name.map(|name| name.0).or_else(|| Some(owned.as_ref()?.job.name()));
        let name = name.unwrap_or_else(|| format!("batch-{}", Pid::this()));
        Ok(Self { name, owned, limitations, signals })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn limitations(&self) -> &[Limitation] {
        &self.limitations
    }

    fn job(&self) -> Option<&Job> {
        self.owned.as_ref().map(|owned| &owned.job)
    }

    /// Runs `command` to its end, passing signals on to it.
    pub fn run(&self, command: Command) -> Result<(ExitStatus, Usage), BatchError> {
        let program = command.get_program().to_owned();
        let (keeper, channel) = self.fork_keeper(command).map_err(|cause| {
            self.job().inspect(|job| job.remove());
            BatchError::NoKeeper(cause)
        })?;
        let mut is_first_look = true;
        let outcome = loop {
            let timeout = if is_first_look { PollTimeout::ZERO } else { PollTimeout::NONE };
            let has_message = channel::wait(&self.signals, Some(&channel), timeout);
            self.pass_signals_on(&channel, std::mem::take(&mut is_first_look));
            match has_message.then(|| channel.receive()) {
                None => {}
                Some(Some(ToLauncher::CommandEnded)) => channel.send(&ToKeeper::Finish),
                Some(Some(ToLauncher::Finished { wait_status, usage, keeper_stays })) => {
                    let outcome = Ok((ExitStatus::from_raw(wait_status), usage));
                    if keeper_stays {
                        return outcome;
                    }
                    break outcome;
                }
                Some(Some(ToLauncher::CannotStart { errno })) => {
                    let cause = io::Error::from_raw_os_error(errno);
                    break Err(BatchError::Start { program, cause });
                }
                Some(None) => {
                    self.job().inspect(|job| job.destroy());
                    break Err(BatchError::KeeperKilled);
                }
            }
        };
        drop(channel);
        let _ = waitpid(keeper, None);
        outcome
    }

    fn fork_keeper(&self, command: Command) -> io::Result<(Pid, Channel)> {
        let (ours, keepers) = Channel::pair()?;
        // SAFETY: the process has one thread, so the child may do anything.
        match unsafe { fork() }? {
            ForkResult::Parent { child } => Ok((child, ours)),
            ForkResult::Child => {
                drop(ours);
                keeper::run(command, self.job(), keepers, &self.signals);
                std::process::exit(0)
            }
        }
    }

    /// `are_early` is for signals that came before the command started, which it cannot have had
    /// from the terminal.
    fn pass_signals_on(&self, keeper: &Channel, are_early: bool) {
        while let Ok(Some(received)) = self.signals.read_signal() {
            let is_terminating = signals::is_terminating(&received);
            let early =
                i32::try_from(received.ssi_signo).ok().filter(|_| are_early && is_terminating);
            if let Some(number) = signals::to_pass_on(&received).map(|it| it as i32).or(early) {
                keeper.send(&ToKeeper::Signal(number));
            }
            if is_terminating {
                // A frozen process cannot run its handler.
                let frozen = self.job().filter(|job| job.state() != JobState::Running);
                let _ = frozen.map(Job::resume);
                keeper.send(&ToKeeper::Stopping { was_frozen: frozen.is_some() });
            }
        }
    }
}
