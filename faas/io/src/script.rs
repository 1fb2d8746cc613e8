//! A Python program that comes with Manx, and that takes and gives a line of JSON at a time.

use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most lines that can be queued in each direction.
const MAX_BACKLOG: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum ScriptError {
    #[error("cannot run {python}: {cause}")]
    Start { python: PathBuf, cause: io::Error },
    #[error("{python}: {last_error_line}")]
    Failed { python: PathBuf, last_error_line: String },
}

/// Dropping it ends the process.
#[derive(Debug)]
pub struct Script {
    python: PathBuf,
    child: Child,
    errors: std::fs::File,
    outgoing: mpsc::SyncSender<String>,
    incoming: mpsc::Receiver<String>,
}

impl Script {
    pub fn start(python: &Path, source: &str) -> Result<Self, ScriptError> {
        Self::spawn(python, source)
            .map_err(|cause| ScriptError::Start { python: python.into(), cause })
    }

    fn spawn(python: &Path, source: &str) -> io::Result<Self> {
        let errors = tempfile::tempfile()?;
        let has_folder = python.components().count() > 1;
        let mut command =
            Command::new(if has_folder { std::path::absolute(python)? } else { python.into() });
        // The working folder is on Python's path, and is no place to import from.
        command.args(["-c", source]).current_dir("/").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.try_clone()?);
        let mut child = command.spawn()?;
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let (outgoing, unsent) = mpsc::sync_channel::<String>(MAX_BACKLOG);
        let (received, incoming) = mpsc::sync_channel(MAX_BACKLOG);
        std::thread::spawn(move || unsent.iter().try_for_each(|line| writeln!(input, "{line}")));
        let mut lines = BufReader::new(output).lines().map_while(Result::ok);
        std::thread::spawn(move || lines.try_for_each(|line| received.send(line)));
        Ok(Self { python: python.into(), child, errors, outgoing, incoming })
    }

    /// Queues a message without waiting. It fails if the queue is full.
    pub fn send(&mut self, message: &impl Serialize) -> Result<(), ScriptError> {
        let line = serde_json::to_string(message).expect("messages are JSON");
        self.outgoing.try_send(line).map_err(|_| self.failure("it has stopped reading"))
    }

    /// None if nothing comes in time.
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        max_wait: Duration,
    ) -> Result<Option<T>, ScriptError> {
        match self.incoming.recv_timeout(max_wait) {
            Ok(line) => serde_json::from_str(&line)
                .map_err(|error| self.failure(&format!("its answer is not valid: {error}"))),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(self.failure("it ended")),
        }
    }

    fn failure(&mut self, otherwise: &str) -> ScriptError {
        // Wait briefly for a process that is exiting, which may not have printed its error yet.
        for _ in 0..100 {
            if self.child.try_wait().is_ok_and(|status| status.is_none()) {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        let mut errors = Vec::new();
        let _ = self.errors.rewind().and_then(|()| self.errors.read_to_end(&mut errors));
        let last_error_line =
            String::from_utf8_lossy(&errors).lines().last().unwrap_or(otherwise).into();
        ScriptError::Failed { python: self.python.clone(), last_error_line }
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
