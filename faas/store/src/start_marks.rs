//! Which stored invocations have reached a handler.
//!
//! After a crash, one that had not is run and one that had gets an error record, so none runs
//! twice. A mark is one write to the page cache, with no sync. That outlives the process but not
//! the kernel, so marks count only in the boot that made them, unless a clean stop has synced them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

/// Slots of 8 bytes follow the header. Each holds the serial number of a started invocation.
const HEADER_BYTES: usize = 64;
const FORMAT: &str = "manx start marks 1";
/// Replaces the boot's id in the header after a clean stop, so that marks count in any boot.
const STOPPED: &str = "stopped";

type Header = [u8; HEADER_BYTES];

#[derive(Debug)]
pub struct StartMarks {
    file: File,
    this_boot: Header,
    slots: Mutex<Slots>,
}

#[derive(Debug, Default)]
struct Slots {
    free: Vec<u32>,
    next: u32,
}

/// Whether one invocation has started. If it has a slot, it must be kept until the invocation's
/// record is stored.
#[derive(Debug, Default)]
pub struct StartMark(Mutex<(Stage, Option<Slot>)>);

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
enum Stage {
    #[default]
    Waiting,
    Started,
    /// This server will not start it.
    Withdrawn,
}

#[derive(Debug)]
struct Slot {
    marks: Arc<StartMarks>,
    number: u32,
    serial: i64,
}

fn header(boot: &str) -> io::Result<Header> {
    let mut header = [0; HEADER_BYTES];
    io::Write::write_all(&mut &mut header[..], format!("{FORMAT} {boot}").as_bytes())?;
    Ok(header)
}

fn offset(slot: u32) -> u64 {
    HEADER_BYTES as u64 + u64::from(slot) * 8
}

impl StartMarks {
    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(path)?;
        let this_boot = header(&fs::read_to_string("/proc/sys/kernel/random/boot_id")?)?;
        Ok(Arc::new(Self { file, this_boot, slots: Mutex::default() }))
    }

    fn do_marks_count(&self) -> bool {
        let mut found = [0; HEADER_BYTES];
        self.file.read_exact_at(&mut found, 0).is_ok()
            && (found == self.this_boot || header(STOPPED).is_ok_and(|stopped| found == stopped))
    }

    /// Claims the slot of an invocation that is known not to have started.
    /// Only for use before [`Self::begin`].
    pub fn reclaim(self: &Arc<Self>, number: u32, serial: i64) -> Option<StartMark> {
        let mut mark = [0; 8];
        // A slot past the end of the file has never been marked.
        self.file.read_at(&mut mark, offset(number)).ok()?;
        if !self.do_marks_count() || mark == serial.to_le_bytes() {
            return None;
        }
        let mut slots = self.slots.lock();
        slots.next = slots.next.max(number + 1);
        let slot = Slot { marks: Arc::clone(self), number, serial };
        Some(StartMark((Stage::Waiting, Some(slot)).into()))
    }

    /// Makes marks count from now on, in this boot. Every invocation that was not reclaimed must
    /// be closed.
    pub fn begin(&self) -> io::Result<()> {
        self.file.write_all_at(&self.this_boot, 0)?;
        self.file.sync_data()
    }

    /// Makes the marks count after a reboot too. No invocation may start afterwards.
    pub fn seal(&self) -> io::Result<()> {
        if self.do_marks_count() {
            self.file.sync_data()?;
            self.file.write_all_at(&header(STOPPED)?, 0)?;
        }
        self.file.sync_data()
    }

    /// Gives an invocation that is about to be stored a slot, unless it has started.
    pub fn claim(self: &Arc<Self>, mark: &StartMark, serial: i64) -> Option<u32> {
        let (stage, slot) = &mut *mark.0.lock();
        if *stage == Stage::Started {
            return None;
        }
        let mut slots = self.slots.lock();
        let number = slots.free.pop().unwrap_or_else(|| {
            slots.next += 1;
            slots.next - 1
        });
        *slot = Some(Slot { marks: Arc::clone(self), number, serial });
        Some(number)
    }
}

impl StartMark {
    /// False if the invocation has been withdrawn, and so must not start.
    pub fn set(&self) -> bool {
        let (stage, slot) = &mut *self.0.lock();
        if *stage == Stage::Waiting {
            *stage = Stage::Started;
            slot.iter().for_each(Slot::write);
        }
        *stage == Stage::Started
    }

    /// It does nothing once the invocation has started.
    pub fn withdraw(&self) {
        let (stage, _) = &mut *self.0.lock();
        if *stage == Stage::Waiting {
            *stage = Stage::Withdrawn;
        }
    }

    pub fn is_withdrawn(&self) -> bool {
        self.0.lock().0 == Stage::Withdrawn
    }
}

impl Slot {
    fn write(&self) {
        let file = &self.marks.file;
        if let Err(error) = file.write_all_at(&self.serial.to_le_bytes(), offset(self.number)) {
            // With the header gone no mark counts, so still nothing runs twice.
            tracing::warn!("cannot mark an invocation as started: {error}");
            let _ = file.set_len(0);
        }
    }
}

impl Drop for StartMark {
    fn drop(&mut self) {
        // A withdrawn invocation stays stored, and the next server will use its slot.
        if let (Stage::Waiting | Stage::Started, Some(slot)) = self.0.get_mut() {
            slot.marks.slots.lock().free.push(slot.number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(marks: &Arc<StartMarks>, serial: i64) -> (StartMark, u32) {
        let mark = StartMark::default();
        let slot = marks.claim(&mark, serial).unwrap();
        (mark, slot)
    }

    #[test]
    fn only_an_unmarked_invocation_of_this_boot_or_of_a_clean_stop_is_reclaimed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let marks = StartMarks::open(file.path()).unwrap();
        marks.begin().unwrap();
        let (started, started_slot) = claim(&marks, 7);
        let (_waiting, waiting_slot) = claim(&marks, 8);
        assert!(started.set());

        let restarted = StartMarks::open(file.path()).unwrap();
        assert!(restarted.reclaim(started_slot, 7).is_none());
        let _reclaimed = restarted.reclaim(waiting_slot, 8).unwrap();
        assert_ne!(claim(&restarted, 9).1, waiting_slot);

        let this_boot = header("another boot").unwrap();
        let file = file.reopen().unwrap();
        let rebooted = Arc::new(StartMarks { file, this_boot, slots: Mutex::default() });
        assert!(rebooted.reclaim(waiting_slot, 8).is_none());
        marks.seal().unwrap();
        assert!(rebooted.reclaim(waiting_slot, 8).is_some());
        assert!(rebooted.reclaim(started_slot, 7).is_none());
    }

    #[test]
    fn a_withdrawn_invocation_keeps_its_slot_and_cannot_start() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let marks = StartMarks::open(file.path()).unwrap();
        let (withdrawn, slot) = claim(&marks, 7);
        withdrawn.withdraw();
        assert!(!withdrawn.set());
        drop(withdrawn);
        assert_ne!(claim(&marks, 8).1, slot);
    }
}
