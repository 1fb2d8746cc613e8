//! The history of episodes for `manx why`. It is bounded, is logged, and survives a restart.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use manx_policy::guard::{self, Resource};
use manx_protocol::messages::guard::Episode;
use manx_types::versioned::{self, Unreadable};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::journal::write_json;

const FILE: &str = "episodes.json";
const VERSION: u32 = 1;
const MAX_EPISODES: usize = 1000;
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default, Deserialize, Serialize)]
struct Stored {
    version: u32,
    episodes: VecDeque<Episode>,
}

/// Identifies an open episode: its Primary, its watch, and when it began.
type Key = (String, Resource, Duration);

#[derive(Debug, Default)]
struct Episodes {
    /// Oldest first. Open ones have their keys.
    all: VecDeque<(Option<Key>, Episode)>,
    /// How many have begun since the agent started, by Primary and kind of resource.
    counts: BTreeMap<String, BTreeMap<String, u64>>,
}

/// A handle on the history. Recording never waits for a disk or for the log.
#[derive(Clone, Debug)]
pub(super) struct History {
    began: Instant,
    episodes: Arc<Mutex<Episodes>>,
    /// A change, with a line for the log if it deserves one.
    changes: Sender<Option<String>>,
}

/// The episodes that an agent has stored in its state folder.
pub fn read_history(folder: &Path) -> io::Result<Vec<Episode>> {
    let bytes = fs::read(folder.join(FILE))?;
    let stored: Stored = versioned::parse(&bytes, VERSION).map_err(io::Error::other)?;
    Ok(stored.episodes.into())
}

impl History {
    /// The thread saves the history once more, and ends, when the last handle is dropped.
    pub(super) fn open(folder: &Path) -> io::Result<(Self, JoinHandle<()>)> {
        let path = folder.join(FILE);
        let stored = read_history(folder).unwrap_or_else(|error| {
            if let Some(cause) = error.get_ref().and_then(|it| it.downcast_ref::<Unreadable>()) {
                let kept = path.with_extension("unreadable");
                tracing::warn!(
                    "cannot read {}, which is now {}: {cause}",
                    path.display(),
                    kept.display()
                );
                let _ = fs::rename(&path, kept);
            }
            Vec::new()
        });
        // Nothing says when an episode that a crash cut short came to its end.
        let closed = |episode: Episode| {
            (None, Episode { end: episode.end.or(Some(episode.start)), ..episode })
        };
        let all = stored.into_iter().map(closed).collect();
        let episodes = Arc::new(Mutex::new(Episodes { all, ..Episodes::default() }));
        let (changes, received) = mpsc::channel();
        let shared = Arc::clone(&episodes);
        let writer = std::thread::Builder::new().name("agent-history".into());
        let writer = writer.spawn(move || keep(path, &shared, &received))?;
        Ok((Self { began: Instant::now(), episodes, changes }, writer))
    }

    /// The guard's clock.
    pub(super) fn now(&self) -> Duration {
        self.began.elapsed()
    }

    pub(super) fn record(&self, primary: &str, changed: Vec<guard::Episode>) {
        let unix_ms = |then: Duration| {
            let time = SystemTime::now() - self.now().saturating_sub(then);
            let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            since.as_millis().try_into().unwrap_or(u64::MAX)
        };
        for change in changed {
            let key = (primary.to_owned(), change.watched.clone(), change.began);
            let mut episode =
                Episode::new(primary, &change, unix_ms(change.began), change.ended.map(unix_ms));
            let episodes = &mut *self.episodes.lock();
            let known = episodes.all.iter().rposition(|(open, _)| open.as_ref() == Some(&key));
            let is_news = episode.end.is_some()
                || known.is_none_or(|at| episodes.all[at].1.action != episode.action);
            let _ = self.changes.send(is_news.then(|| format!("{primary}: {episode}")));
            let key = episode.end.is_none().then_some(key);
            if let Some(at) = known {
                episode.start = episodes.all[at].1.start;
                episodes.all[at] = (key, episode);
                continue;
            }
            let counts = episodes.counts.entry(primary.into()).or_default();
            *counts.entry(episode.resource.clone()).or_default() += 1;
            episodes.all.push_back((key, episode));
            if episodes.all.len() > MAX_EPISODES {
                let oldest_closed = episodes.all.iter().position(|(key, _)| key.is_none());
                episodes.all.remove(oldest_closed.unwrap_or(0));
            }
        }
    }

    pub(super) fn episodes(&self) -> Vec<Episode> {
        self.episodes.lock().all.iter().map(|(_, episode)| episode.clone()).collect()
    }

    pub(super) fn counts(&self, primary: &str) -> BTreeMap<String, u64> {
        self.episodes.lock().counts.get(primary).cloned().unwrap_or_default()
    }

    /// Drops the counts of a Primary that has gone. Its episodes stay.
    pub(super) fn forget(&self, primary: &str) {
        self.episodes.lock().counts.remove(primary);
    }
}

fn keep(path: PathBuf, episodes: &Mutex<Episodes>, changes: &Receiver<Option<String>>) {
    let mut has_failed = false;
    while let Ok(first) = changes.recv() {
        let due = Instant::now() + SAVE_INTERVAL;
        let mut change: Result<_, RecvTimeoutError> = Ok(first);
        while let Ok(line) = change {
            line.iter().for_each(|line| tracing::info!("{line}"));
            change = changes.recv_timeout(due.saturating_duration_since(Instant::now()));
        }
        let all = episodes.lock().all.iter().map(|(_, episode)| episode.clone()).collect();
        let saved = write_json(&path, &Stored { version: VERSION, episodes: all });
        if let (Err(error), false) = (&saved, has_failed) {
            tracing::warn!("cannot save {}: {error}", path.display());
        }
        has_failed = saved.is_err();
    }
}
