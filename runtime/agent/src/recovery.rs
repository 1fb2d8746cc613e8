//! Undoes what an agent that crashed has left in its journal.

use manx_host::sysfs::FileValue;

use crate::boost::{self, priority};
use crate::cache::claim::{self, Claim};
use crate::guard::undo::{self, Undo};
use crate::harvest::record::{self, UndoRecord};
use crate::interrupts::Steering;
use crate::journal::{Journal, JournalError, Restored, Section};
use crate::power::originals;
use crate::unlisted::Unlisted;

/// What could not be undone.
pub(crate) struct Leftovers {
    pub records: Vec<UndoRecord>,
    pub undos: Vec<Undo>,
    pub claims: Vec<Claim>,
    pub settings: Vec<FileValue>,
    pub classes: priority::Classes,
    pub unlisted: Unlisted,
    pub steering: Steering,
}

/// Whatever the kernel refuses to undo stays in the journal.
pub fn restore(journal: &Journal) -> Result<Restored, JournalError> {
    restore_keeping(journal).map(|(restored, _)| restored)
}

/// As [`restore`], and also returns what stays, so that a new agent can try again.
pub(crate) fn restore_keeping(journal: &Journal) -> Result<(Restored, Leftovers), JournalError> {
    let mut restored = Restored::default();
    let settings = originals::restore(journal.load(Section::PowerSettings)?, &mut restored);
    journal.save(Section::PowerSettings, &settings)?;
    if settings.is_empty() {
        boost::end_boosts(journal.folder());
    }
    let classes = priority::restore(journal.load(Section::SpeedSelect)?, &mut restored);
    journal.save(Section::SpeedSelect, &classes)?;
    // The guard's changes are inside groups that the records' undoing removes.
    let undos = undo::all(journal.load(Section::Guard)?, &mut restored);
    journal.save(Section::Guard, &undos)?;
    let records = record::undo_all(journal.load(Section::Workloads)?, &mut restored);
    record::save(journal, &records)?;
    let unlisted = Unlisted::restore(journal, &mut restored)?;
    let steering = Steering::restore(journal, &mut restored)?;
    let claims = claim::restore(journal, &mut restored)?;
    Ok((restored, Leftovers { records, undos, claims, settings, classes, unlisted, steering }))
}
