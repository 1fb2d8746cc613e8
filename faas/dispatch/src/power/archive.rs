//! Functions' histories as a file, which is also what one node gives another.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use manx_host::atomic_file::AtomicFile;
use manx_types::versioned::{self, Unreadable};
use serde::{Deserialize, Serialize};

use super::{MAX_FUNCTIONS, Profile, Profiles};

pub const FILE: &str = "power-history.json";
pub const MAX_BYTES: usize = 128 << 20;
const VERSION: u32 = 1;
const SAVE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("it is not a history from `manx power export`: {0}")]
    Damaged(String),
    #[error("it has format {0}, and this release reads up to {VERSION}")]
    Newer(u32),
}

#[derive(Deserialize, Serialize)]
struct Contents {
    version: u32,
    functions: BTreeMap<String, Profile>,
}

impl Profiles {
    pub fn export(&self) -> Vec<u8> {
        let shared = self.functions.lock().clone();
        let functions = shared.into_iter().map(|(name, it)| (name, it.lock().clone())).collect();
        serde_json::to_vec(&Contents { version: VERSION, functions }).expect("keys are strings")
    }

    /// Returns how many functions it learnt of. A file that is refused changes nothing.
    pub fn import(&self, bytes: &[u8]) -> Result<usize, ArchiveError> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let Contents { functions, .. } =
            versioned::parse(bytes, VERSION).map_err(|error| match error {
                Unreadable::Damaged(cause) => ArchiveError::Damaged(cause.to_string()),
                Unreadable::Newer { found, .. } => ArchiveError::Newer(found),
            })?;
        if functions.len() > MAX_FUNCTIONS {
            return Err(ArchiveError::Damaged(format!("it has over {MAX_FUNCTIONS} functions")));
        }
        let is_unsound = |it: &Profile| !it.machines.values().all(|history| history.is_sound());
        if let Some((name, _)) = functions.iter().find(|(_, profile)| is_unsound(profile)) {
            let problem = format!("the figures of {name:.300} are impossible");
            return Err(ArchiveError::Damaged(problem));
        }
        let count = self.absorb(functions);
        self.is_unsaved.fetch_or(count > 0, Ordering::Relaxed);
        Ok(count)
    }
}

/// Keeps the data folder's file current.
pub struct Archive {
    profiles: Arc<Profiles>,
    /// `None` if the existing file must not be replaced, such as one from a newer release.
    path: Option<PathBuf>,
}

impl Archive {
    /// Histories can be learnt again, so no trouble with them stops a server.
    pub fn open(profiles: Arc<Profiles>, path: PathBuf) -> Arc<Self> {
        let shown = path.display();
        let is_ours = match fs::read(&path).map(|bytes| profiles.import(&bytes)) {
            Ok(Ok(_)) => true,
            Err(error) if error.kind() == ErrorKind::NotFound => true,
            Ok(Err(error @ ArchiveError::Damaged(_))) => {
                tracing::warn!("setting {shown} aside, because {error}");
                fs::rename(&path, path.with_extension("damaged")).is_ok()
            }
            Ok(Err(error)) => {
                tracing::warn!("leaving {shown} as it is, because {error}");
                false
            }
            Err(error) => {
                tracing::warn!("cannot read {shown}: {error}");
                false
            }
        };
        profiles.is_unsaved.store(false, Ordering::Relaxed);
        Arc::new(Self { profiles, path: is_ours.then_some(path) })
    }

    pub fn save(&self) {
        let is_unsaved = |_: &&PathBuf| self.profiles.is_unsaved.swap(false, Ordering::Relaxed);
        let Some(path) = self.path.as_ref().filter(is_unsaved) else { return };
        let bytes = self.profiles.export();
        if let Err(error) = AtomicFile::create(path, 0o600).and_then(|file| file.commit(&bytes)) {
            tracing::warn!("cannot write {}: {error}", path.display());
            self.profiles.is_unsaved.store(true, Ordering::Relaxed);
        }
    }

    pub async fn keep_saving(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            if self.profiles.is_unsaved.load(Ordering::Relaxed) {
                let archive = Arc::clone(&self);
                let _ = tokio::task::spawn_blocking(move || archive.save()).await;
            }
        }
    }
}
