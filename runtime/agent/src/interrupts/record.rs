//! What the journal keeps of the masks of interrupts and of unbound kernel work.

use std::path::{Path, PathBuf};

use manx_host::interrupts::MaskFile;
use manx_host::topology;
use manx_types::{CoreSet, Topology};
use serde::{Deserialize, Serialize};

use crate::journal::Restored;

/// What the log and a dry run call these changes.
pub(super) const NAME: &str = "interrupts";
/// An interrupt that is new since the last look has one of this many latest defaults.
const DEFAULTS_KEPT: usize = 4;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Record {
    pub sysroot: PathBuf,
    /// In order of file. It has the unchanged masks too, to tell them from new interrupts'.
    pub masks: Vec<Setting>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Setting {
    pub file: MaskFile,
    pub original: CoreSet,
    /// The agent's masks that the file may hold, since a crash may come between journal and write.
    pub written: Vec<CoreSet>,
    /// The original was a driver's choice, and no operator's.
    #[serde(skip)]
    pub is_drivers: bool,
    /// The kernel has refused to move the interrupt.
    #[serde(skip)]
    pub is_managed: bool,
}

impl Setting {
    /// Notes that the file is about to be given `wanted`.
    pub fn expect(&mut self, wanted: CoreSet) {
        self.written.retain(|&mask| mask != wanted);
        self.written.extend((wanted != self.original).then_some(wanted));
    }

    /// Forgets the masks that the file cannot hold, now that `wanted` has been written or refused.
    pub fn settle(&mut self, wanted: CoreSet, is_written: bool) {
        if is_written && self.file == MaskFile::Default {
            self.written.drain(..self.written.len().saturating_sub(DEFAULTS_KEPT));
        } else {
            self.written.retain(|&mask| (mask == wanted) == is_written);
        }
    }

    /// Whether nobody else has set the mask. The kernel resets one whose cores all go offline.
    fn is_as_left(&self, now: CoreSet, online: CoreSet) -> bool {
        let shows = |mask: &CoreSet| *mask & online == now & online;
        self.written.iter().any(shows)
            || self.written.last().is_some_and(|last| !last.intersects(online))
            || shows(&self.original) && (self.written.is_empty() || !self.is_drivers)
    }
}

impl Record {
    pub fn new(sysroot: &Path) -> Self {
        Self { sysroot: sysroot.to_owned(), masks: Vec::new() }
    }

    pub fn has_changed_anything(&self) -> bool {
        self.masks.iter().any(|setting| !setting.written.is_empty())
    }

    pub fn get(&self, file: MaskFile) -> Option<&Setting> {
        self.masks.binary_search_by_key(&file, |it| it.file).ok().map(|index| &self.masks[index])
    }

    /// The mask that a new interrupt would have had, if `now` came from the agent's default. The
    /// kernel narrows the default to the device's node, if it can.
    fn inherited(&self, now: CoreSet, topology: &Topology) -> Option<CoreSet> {
        let default = self.get(MaskFile::Default)?;
        let mut scopes = [CoreSet::ALL].into_iter().chain(topology.nodes.values().copied());
        let visible = now & topology.online;
        let scope = scopes.find(|&scope| {
            default.written.iter().any(|&given| given & scope & topology.online == visible)
        });
        scope.map(|scope| default.original & scope)
    }

    /// Every mask that the machine has now, with what is known of its original.
    pub fn survey(&self, topology: &Topology) -> Vec<(Setting, CoreSet)> {
        let files = [MaskFile::Workqueues, MaskFile::Default].into_iter();
        let read = |file: MaskFile| {
            let now = file.read(&self.sysroot).filter(|cores| !cores.is_empty())?;
            let known = self.get(file);
            if let Some(known) = known.filter(|known| known.is_as_left(now, topology.online)) {
                return Some((known.clone(), now));
            }
            let is_interrupt = matches!(file, MaskFile::Interrupt(_));
            let inherited = self.inherited(now, topology).filter(|_| is_interrupt);
            // Whoever overwrites the agent's mask means it, even with the driver's own.
            let is_drivers = known.is_none_or(|known| known.written.is_empty())
                && inherited.is_none()
                && file.hint(&self.sysroot) == Some(now);
            let (original, written) = (inherited.unwrap_or(now), inherited.map(|_| now));
            let written = Vec::from_iter(written);
            Some((Setting { file, original, written, is_drivers, is_managed: false }, now))
        };
        files.chain(MaskFile::interrupts(&self.sysroot)).filter_map(read).collect()
    }

    /// Puts back every mask that is still the agent's. True if nothing is left to undo.
    pub fn undo(&self, restored: &mut Restored) -> bool {
        let topology = topology::read(&self.sysroot).unwrap_or(Topology::flat(CoreSet::ALL));
        let failures = restored.failures.len();
        for (Setting { file, original, written, .. }, now) in self.survey(&topology) {
            if written.is_empty() || now == original {
                continue;
            }
            let change = describe(file, &self.sysroot, original);
            match write(file, &self.sysroot, original) {
                Ok(()) => restored.changes.push(format!("{NAME}: {change}")),
                // An interrupt cannot go back to cores that are offline.
                Err(error) if file.is_managed(&error) || !original.intersects(topology.online) => {}
                Err(error) => restored.failures.push(format!("{NAME}: cannot {change}: {error}")),
            }
        }
        restored.failures.len() == failures
    }
}

/// An interrupt that has gone meanwhile needs no change.
pub(super) fn write(file: MaskFile, sysroot: &Path, cores: CoreSet) -> std::io::Result<()> {
    file.write(sysroot, cores).or_else(|error| match file.path(sysroot).exists() {
        true => Err(error),
        false => Ok(()),
    })
}

pub(super) fn describe(file: MaskFile, sysroot: &Path, cores: CoreSet) -> String {
    format!("set {} to cores {cores}", file.path(sysroot).display())
}
