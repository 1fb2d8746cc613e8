//! An agent's link to its rack. It takes its share from the coordinator, which it may itself
//! become.
//!
//! ```text
//! agent ⇄ member ⇄ etcd: an entry for each server, and the coordinator's offers
//! ```

mod layout;
mod member;

use std::io;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::Duration;

use manx_protocol::client::Client;
use manx_protocol::config::rack::Settings;
use manx_protocol::messages::boost::{BoostStatus, Command};
use tokio::sync::oneshot;
use tokio::time::{MissedTickBehavior, timeout};

use self::member::RackMember;

const SYNCS_PER_LEASE: u32 = 4;
const LEAVING_TIME: Duration = Duration::from_secs(1);

/// Leaves the rack when it is dropped.
#[derive(Debug)]
pub struct RackLink(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

fn send_to_agent(agent: &Path, command: Command) -> Result<Box<BoostStatus>, String> {
    let answer = Client::connect(agent).and_then(|mut client| client.boost(command));
    answer.map_err(|error| format!("the agent does not take the rack's news: {error}"))
}

async fn keep_synchronized(member: &mut RackMember, lease: Duration) {
    let mut ticks = tokio::time::interval(lease / SYNCS_PER_LEASE);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        member.synchronize().await;
    }
}

impl RackLink {
    /// `agent` is the socket of this process's own agent, which takes rack updates from no other.
    pub fn start(settings: &Settings, server: &str, agent: PathBuf) -> io::Result<Self> {
        let mut member = RackMember::new(settings, server, agent).map_err(io::Error::other)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (lease, (stop, stopped)) = (settings.lease(), oneshot::channel());
        let work = async move {
            tokio::select! {
                () = keep_synchronized(&mut member, lease) => {}
                _ = stopped => {}
            }
            let _ = timeout(LEAVING_TIME, member.leave()).await;
        };
        let thread = std::thread::Builder::new().name("agent-rack".into());
        Ok(Self(Some((stop, thread.spawn(move || runtime.block_on(work))?))))
    }
}

impl Drop for RackLink {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
