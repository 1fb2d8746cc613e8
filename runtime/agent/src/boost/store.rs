//! Keeps the ledger and the history in the agent's folder.
//!
//! The ledger names the cores that may be boosted before they are. After a crash they are charged
//! for all the time until their frequencies were put back, so a crash never earns a core time.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use manx_host::clock::{boot_id, uptime_seconds};
use manx_policy::boost::governor::Governor;
use manx_policy::boost::history::{History, PowerDraw};
use manx_policy::boost::ledger::Ledger;
use manx_types::CoreSet;
use manx_types::versioned::{self, Unreadable};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::journal::write_json;

const LEDGER_FILE: &str = "boost-ledger.json";
const HISTORY_FILE: &str = "boost-history.json";
/// Of both files.
const VERSION: u32 = 1;
/// How often the ledger is saved: while any core is boosted, and while none is.
const SAVING_SECONDS: [f64; 2] = [30.0, 300.0];

#[derive(Deserialize, Serialize)]
struct SavedLedger {
    version: u32,
    boot_id: String,
    uptime_seconds: f64,
    allowance_seconds: f64,
    boosted: CoreSet,
    ledger: Ledger,
}

#[derive(Deserialize, Serialize)]
struct SavedHistory {
    version: u32,
    slots: Vec<Option<PowerDraw>>,
}

#[derive(Debug)]
pub(super) struct Store {
    folder: PathBuf,
    /// What the file names as boosted, and when it was written.
    saved: (CoreSet, f64),
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, String> {
    let name = path.display();
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|error| format!("cannot read {name}: {error}"))?,
    };
    versioned::parse(&bytes, VERSION).map_err(|error| match error {
        Unreadable::Damaged(_) => format!("{name} is damaged ({error}); remove it to start afresh"),
        Unreadable::Newer { found, .. } => {
            format!("{name} has format {found}, and this Manx knows {VERSION}")
        }
    })
}

fn write(path: &Path, contents: &impl Serialize) -> Result<(), String> {
    write_json(path, contents).map_err(|error| format!("cannot write {}: {error}", path.display()))
}

impl SavedLedger {
    /// Time for which the machine was off does not count towards the next week.
    fn catch_up(&mut self, now: f64) {
        let boosted = std::mem::take(&mut self.boosted);
        let then = std::mem::replace(&mut self.uptime_seconds, now);
        if std::mem::replace(&mut self.boot_id, boot_id()) == self.boot_id {
            self.ledger.pass(now - then, boosted, self.allowance_seconds);
        } else {
            self.ledger.charge(boosted, SAVING_SECONDS[0]);
            self.ledger.pass(now, CoreSet::default(), self.allowance_seconds);
        }
    }
}

/// Stops charging the cores that a crashed agent had boosted, once their frequencies are restored.
/// If this fails, they are only charged for longer.
pub(crate) fn end_boosts(folder: &Path) {
    let path = folder.join(LEDGER_FILE);
    let found = read::<SavedLedger>(&path).ok().flatten();
    if let Some(mut saved) = found.filter(|it| !it.boosted.is_empty()) {
        saved.catch_up(uptime_seconds());
        let _ = write(&path, &saved);
    }
}

impl Store {
    /// A file that cannot be used is left as it is.
    pub fn open(folder: &Path, governor: &mut Governor, now: f64) -> Result<Self, String> {
        let history = read::<SavedHistory>(&folder.join(HISTORY_FILE))?;
        if let Some(mut saved) = read::<SavedLedger>(&folder.join(LEDGER_FILE))? {
            saved.catch_up(now);
            governor.ledger = saved.ledger;
        }
        governor.history = History::of(history.map(|it| it.slots).unwrap_or_default());
        Ok(Self { folder: folder.to_owned(), saved: Default::default() })
    }

    /// Saves whatever is due. The governor's last decision may be carried out only if this
    /// succeeds.
    pub fn keep(
        &mut self,
        governor: &mut Governor,
        allowance: f64,
        now: f64,
    ) -> Result<(), String> {
        if std::mem::take(&mut governor.has_learnt) {
            let history = SavedHistory { version: VERSION, slots: governor.history.slots().into() };
            if let Err(problem) = write(&self.folder.join(HISTORY_FILE), &history) {
                tracing::warn!("{problem}");
            }
        }
        let (named, then) = self.saved;
        let is_due = now >= then + SAVING_SECONDS[usize::from(named.is_empty())];
        if is_due || !named.covers(governor.boosted) {
            self.save(governor, allowance, now)?;
        }
        Ok(())
    }

    pub fn save(&mut self, governor: &Governor, allowance: f64, now: f64) -> Result<(), String> {
        let saved = SavedLedger {
            version: VERSION,
            boot_id: boot_id(),
            uptime_seconds: now,
            allowance_seconds: allowance,
            boosted: governor.boosted,
            ledger: governor.ledger.clone(),
        };
        write(&self.folder.join(LEDGER_FILE), &saved)?;
        self.saved = (governor.boosted, now);
        Ok(())
    }
}
