//! Sends a server's frequency settings to the agent, on a thread and a connection of their own.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use manx_host::scheduling;
use manx_policy::pacing::frequencies::FrequencySetting;

use crate::client::Client;
use crate::messages::Request;

/// Settings are sent again this often, in case the agent has restarted.
const REPEAT: Duration = Duration::from_millis(500);

/// The agent gives the cores back to their governors when this is dropped.
#[derive(Debug)]
pub(super) struct FrequencySender(Sender<Vec<FrequencySetting>>);

impl FrequencySender {
    pub fn start(socket: PathBuf) -> io::Result<Self> {
        let (sender, settings) = mpsc::channel();
        let thread = std::thread::Builder::new().name("agent-throttle".into());
        thread.spawn(move || carry(&socket, &settings)).map(|_| Self(sender))
    }

    pub fn set(&self, settings: Vec<FrequencySetting>) {
        let _ = self.0.send(settings);
    }
}

fn carry(socket: &std::path::Path, wanted: &Receiver<Vec<FrequencySetting>>) {
    scheduling::prefer_short_slices();
    let (mut client, mut settings) = (None, Vec::new());
    loop {
        match wanted.recv_timeout(if settings.is_empty() { Duration::MAX } else { REPEAT }) {
            Ok(next) => settings = wanted.try_iter().last().unwrap_or(next),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        // After a refusal the connection is closed, which makes the agent release every core's
        // clock.
        let request = Request::Pace { settings: settings.clone() };
        let connected = client.or_else(|| Client::connect(socket).ok());
        client =
            connected.and_then(|mut client: Client| client.ask(request).is_ok().then_some(client));
    }
}
