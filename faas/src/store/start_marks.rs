//! Which stored invocations have reached a handler.
//!
//! After a crash, one that had not is run and one that had gets an error record, so none runs
//! twice. A mark is one write to the page cache, with no sync. That outlives the process but not
//! the kernel, so marks count only in the boot that made them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

/// Slots of 8 bytes follow the header. Each holds the serial number of a started invocation.
const HEADER_BYTES: usize = 64;
const FORMAT: &str = "manx start marks 1";

#[derive(Debug)]
pub struct StartMarks {
    file: File,
    slots: Mutex<Slots>,
}

#[derive(Debug, Default)]
struct Slots {
    free: Vec<u32>,
    next: u32,
}

/// One invocation's slot. It must be kept until the invocation's record is stored.
#[derive(Debug)]
pub struct StartMark {
    marks: Arc<StartMarks>,
    pub slot: u32,
    serial: i64,
    is_set: AtomicBool,
}

fn header() -> io::Result<[u8; HEADER_BYTES]> {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let mut header = [0; HEADER_BYTES];
    io::Write::write_all(&mut &mut header[..], format!("{FORMAT} {boot_id}").as_bytes())?;
    Ok(header)
}

fn offset(slot: u32) -> u64 {
    HEADER_BYTES as u64 + u64::from(slot) * 8
}

impl StartMarks {
    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(path)?;
        Ok(Arc::new(Self { file, slots: Mutex::default() }))
    }

    /// Claims the slot of an invocation that is known not to have started.
    /// Only for use before [`Self::begin`].
    pub fn reclaim(self: &Arc<Self>, slot: u32, serial: i64) -> Option<StartMark> {
        let (mut found, mut mark) = ([0; HEADER_BYTES], [0; 8]);
        self.file.read_exact_at(&mut found, 0).ok()?;
        // A slot past the end of the file has never been marked.
        self.file.read_at(&mut mark, offset(slot)).ok()?;
        if found != header().ok()? || mark == serial.to_le_bytes() {
            return None;
        }
        let mut slots = self.slots.lock();
        slots.next = slots.next.max(slot + 1);
        Some(StartMark { marks: Arc::clone(self), slot, serial, is_set: false.into() })
    }

    /// Makes marks count from now on. Every invocation that was not reclaimed must be closed.
    pub fn begin(&self) -> io::Result<()> {
        self.file.write_all_at(&header()?, 0)
    }

    pub fn claim(self: &Arc<Self>, serial: i64) -> StartMark {
        let mut slots = self.slots.lock();
        let slot = slots.free.pop().unwrap_or_else(|| {
            slots.next += 1;
            slots.next - 1
        });
        StartMark { marks: Arc::clone(self), slot, serial, is_set: false.into() }
    }
}

impl StartMark {
    pub fn set(&self) {
        if self.is_set.swap(true, Ordering::Relaxed) {
            return;
        }
        if let Err(error) =
            self.marks.file.write_all_at(&self.serial.to_le_bytes(), offset(self.slot))
        {
            // With the header gone no mark counts, so still nothing runs twice.
            tracing::warn!("cannot mark an invocation as started: {error}");
            let _ = self.marks.file.set_len(0);
        }
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Relaxed)
    }
}

impl Drop for StartMark {
    fn drop(&mut self) {
        self.marks.slots.lock().free.push(self.slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unmarked_invocation_of_this_boot_is_reclaimed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let marks = StartMarks::open(file.path()).unwrap();
        marks.begin().unwrap();
        let (started, waiting) = (marks.claim(7), marks.claim(8));
        started.set();

        let restarted = StartMarks::open(file.path()).unwrap();
        assert!(restarted.reclaim(started.slot, 7).is_none());
        let reclaimed = restarted.reclaim(waiting.slot, 8).unwrap();
        assert_ne!(restarted.claim(9).slot, reclaimed.slot);

        file.as_file().write_all_at(b"another boot", 20).unwrap();
        assert!(StartMarks::open(file.path()).unwrap().reclaim(waiting.slot, 8).is_none());
    }
}
