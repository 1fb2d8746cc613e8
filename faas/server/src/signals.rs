//! The signals that a server obeys.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

pub(crate) struct StopSignals([Signal; 2]);

impl StopSignals {
    pub(crate) fn listen() -> io::Result<Self> {
        // With this caught, a file-size limit fails a write as a full disk does.
        let _ = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub(crate) async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
