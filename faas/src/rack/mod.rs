//! An agent's link to its rack: it takes its share from the coordinator, and may be elected to it.
//!
//! ```text
//! agent ⇄ seat ⇄ etcd: a card for each server, and the coordinator's offers
//! ```

mod layout;
mod seat;
mod settings;

use std::io;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::Duration;

use manx_protocol::client::Client;
use manx_protocol::messages::boost::{BoostStatus, Command};
use tokio::sync::oneshot;
use tokio::time::{MissedTickBehavior, timeout};

use self::seat::Seat;
pub use self::settings::{ScaleOut, Settings, Webhook};

const TURNS_PER_LEASE: u32 = 4;
const LEAVING_TIME: Duration = Duration::from_secs(1);

/// Leaves the rack when it is dropped.
#[derive(Debug)]
pub struct Link(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

fn tell(agent: &Path, command: Command) -> Result<Box<BoostStatus>, String> {
    let answer = Client::connect(agent).and_then(|mut client| client.boost(command));
    answer.map_err(|error| format!("the agent does not take the rack's news: {error}"))
}

async fn take_turns(seat: &mut Seat, lease: Duration) {
    let mut turns = tokio::time::interval(lease / TURNS_PER_LEASE);
    turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        turns.tick().await;
        seat.take_turn().await;
    }
}

impl Link {
    /// For the agent of this process.
    pub fn start(settings: &Settings, server: &str, agent: PathBuf) -> io::Result<Self> {
        let mut seat = Seat::new(settings, server, agent).map_err(io::Error::other)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (lease, (stop, stopped)) = (settings.lease(), oneshot::channel());
        let work = async move {
            tokio::select! {
                () = take_turns(&mut seat, lease) => {}
                _ = stopped => {}
            }
            let _ = timeout(LEAVING_TIME, seat.leave()).await;
        };
        let thread = std::thread::Builder::new().name("agent-rack".into());
        Ok(Self(Some((stop, thread.spawn(move || runtime.block_on(work))?))))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
