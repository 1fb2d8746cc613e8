//! Finds a few busy TCP connections of each Primary.
//!
//! Listing sockets takes time in proportion to all that the machine has. So a survey runs on a
//! thread of its own, and the next waits the longer the more that one cost.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use manx_host::clock::thread_cpu_time;
use manx_host::network::{Namespace, SocketTable, TcpSocket};
use manx_host::open_files::OpenFiles;
use manx_host::thread::Tid;

use crate::guard::board::Roster;

const SAMPLED_CONNECTIONS: usize = 8;
/// The least time between surveys, and how many times its own cost a survey is followed by. So they
/// take 1% of a core at most while Harvest work sends, and 0.1% otherwise.
const BUSY_PACE: (Duration, u32) = (Duration::from_millis(200), 100);
const QUIET_PACE: (Duration, u32) = (Duration::from_secs(2), 1000);

#[derive(Debug)]
pub(super) struct Connection {
    pub table: Arc<SocketTable>,
    pub socket: TcpSocket,
}

/// The connections that have sent most recently, by the Primary's name.
pub(super) type Samples = BTreeMap<String, Vec<Connection>>;

#[derive(Debug, Default)]
struct Survey {
    samples: Samples,
    refusal: Option<String>,
    cost: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Surveyor {
    running: Option<JoinHandle<Survey>>,
    /// When the last one began, and its CPU time.
    last: Option<(Instant, Duration)>,
    pub refusal: Option<String>,
}

impl Surveyor {
    /// Starts a survey if one is due, and returns the samples of one that has just ended.
    pub fn poll(&mut self, roster: &Arc<Roster>, is_harvest_sending: bool) -> Option<Samples> {
        if let Some(finished) = self.running.take_if(|thread| thread.is_finished()) {
            let survey = finished.join().ok()?;
            self.last = self.last.map(|(began, _)| (began, survey.cost));
            self.refusal = survey.refusal;
            return Some(survey.samples);
        }
        let (least, factor) = if is_harvest_sending { BUSY_PACE } else { QUIET_PACE };
        let is_due = self.last.is_none_or(|(at, cost)| at.elapsed() >= least.max(cost * factor));
        if is_due && self.running.is_none() && !roster.primaries.is_empty() {
            self.last = Some((Instant::now(), Duration::ZERO));
            let roster = Arc::clone(roster);
            let thread = std::thread::Builder::new().name("agent-network".into());
            self.running = thread.spawn(move || Survey::take(&roster)).ok();
        }
        None
    }
}

/// The Primaries' sockets in one namespace.
#[derive(Default)]
struct Owners<'a> {
    /// A process through which the namespace can be reached.
    member: Tid,
    by_inode: BTreeMap<u64, &'a str>,
    /// A server has too many connections to look up, so they are known by its listening sockets.
    by_port: BTreeMap<u16, Vec<(IpAddr, &'a str)>>,
}

impl<'a> Owners<'a> {
    fn of_connection(&self, socket: &TcpSocket) -> Option<&'a str> {
        self.by_inode.get(&socket.inode).copied().or_else(|| {
            let mut listeners = self.by_port.get(&socket.local.port())?.iter();
            listeners.find(|(ip, _)| ip.is_unspecified() || *ip == socket.local.ip()).map(|it| it.1)
        })
    }

    fn sample(mut self, samples: &mut Samples) -> io::Result<()> {
        let table = Arc::new(SocketTable::open(self.member)?);
        table.for_each(|socket| {
            if socket.is_listening {
                if let Some(&owner) = self.by_inode.get(&socket.inode) {
                    let listeners = self.by_port.entry(socket.local.port()).or_default();
                    listeners.push((socket.local.ip(), owner));
                }
            } else if let Some(owner) =
                self.of_connection(&socket).filter(|_| !socket.is_loopback())
            {
                let sample = samples.entry(owner.into()).or_default();
                let at =
                    sample.partition_point(|it| it.socket.last_sent_ago <= socket.last_sent_ago);
                sample.insert(at, Connection { table: Arc::clone(&table), socket });
                sample.truncate(SAMPLED_CONNECTIONS);
            }
        })
    }
}

impl Survey {
    fn take(roster: &Roster) -> Self {
        let mut namespaces = BTreeMap::<Namespace, Owners>::new();
        for primary in &roster.primaries {
            // A container's group may also hold its monitor, which is in the host's namespace.
            let mut processes = BTreeMap::<Namespace, Vec<Tid>>::new();
            for pid in primary.processes() {
                Namespace::of(pid)
                    .into_iter()
                    .for_each(|it| processes.entry(it).or_default().push(pid));
            }
            for (namespace, pids) in processes {
                for inode in OpenFiles::of(&pids).sockets {
                    let owners = namespaces.entry(namespace).or_default();
                    owners.member = pids[0];
                    owners.by_inode.insert(inode, &primary.name);
                }
            }
        }
        let mut survey = Self::default();
        for owners in namespaces.into_values() {
            let member = owners.member;
            let error = owners.sample(&mut survey.samples).err();
            // A process that has just ended has no namespace.
            if let Some(error) = error.filter(|_| Namespace::of(member).is_some()) {
                survey.refusal = Some(format!(
                    "cannot read a Primary's TCP connections: {error}. That needs \
                     CONFIG_INET_TCP_DIAG, netlink sockets, and for a container CAP_SYS_ADMIN"
                ));
            }
        }
        Self { cost: thread_cpu_time(), ..survey }
    }
}
