//! The server's side of the memory it shares with one handler. faas/languages/native/ring.h is the
//! other side.
//!
//! User code can write anything here at any time. So the server keeps its own positions, reads
//! each field once, bounds it, and copies bytes out before it looks at them.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};
use std::time::Duration;

use faas_sandbox::output::STREAMS;
use faas_types::action::MAX_PAYLOAD_BYTES;
use faas_types::activation::ActivationId;
use manx_types::CoreId;
use memmap2::MmapRaw;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::policy::{BRIEF_STRETCH, Stretches};

const VERSION: u32 = 1;
/// Few enough that the slots and a small payload share one page.
pub(super) const SLOTS: usize = 24;
/// A payload with its default parameters.
pub(super) const MAX_CALL_BYTES: usize = 4 * MAX_PAYLOAD_BYTES;
/// Pages are allocated only when touched. The odd tail keeps the areas' first lines in different
/// cache sets.
const AREA_BYTES: usize = MAX_CALL_BYTES + 256;

const EMPTY: u32 = 0;
const POSTED: u32 = 1;
const DONE: u32 = 3;

const IN_EVENT_LOOP: u32 = 2;

const FILTER_WRITES: u32 = 1;
const FILTER_WRITES_AND_READS: u32 = 2;

#[repr(C, align(128))]
struct Slot {
    state: AtomicU32,
    area: AtomicU32,
    length: AtomicU32,
    status: AtomicU32,
    deadline_epoch_ms: AtomicU64,
    started_ns: AtomicU64,
    finished_ns: AtomicU64,
    blocked_ns: AtomicU64,
    log_end: [AtomicU64; STREAMS],
    activation_id: [AtomicU64; 4],
    blocks: AtomicU32,
    long_stretches: AtomicU32,
    brief_stretches: AtomicU32,
    cpu: AtomicU32,
    variables_length: AtomicU32,
}

#[repr(C)]
struct Shared {
    version: AtomicU32,
    area_bytes: AtomicU32,
    spin_ns: AtomicU32,
    watched: AtomicU32,
    bell_armed: AtomicU32,
    sleeping: AtomicU32,
    log_version: AtomicU32,
    brief_ns: AtomicU32,
    log_read: [AtomicU64; STREAMS],
    asking: AtomicU32,
    blocked_since_ns: AtomicU64,
    api_address: AtomicU32,
    own_address: AtomicU32,
    api_port: AtomicU32,
    filter: AtomicU32,
    listener: AtomicI32,
    max_result_bytes: AtomicU32,
    slots: [Slot; SLOTS],
}

const _: () = assert!(size_of::<Slot>() == 128 && std::mem::offset_of!(Shared, slots) == 128);

/// How a handler waited for its next call.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Sleep {
    Awake,
    OnFutex,
    InEventLoop,
}

/// What a handler claims about a call that it finished.
#[derive(Debug)]
pub(super) struct Reply {
    pub(super) status: u32,
    /// The reply's bytes, or only their length if that is more than a result may have.
    pub(super) body: Result<Vec<u8>, usize>,
    pub(super) started: Duration,
    pub(super) finished: Duration,
    pub(super) blocked: Duration,
    pub(super) stretches: Stretches,
    pub(super) log_end: [u64; STREAMS],
}

#[derive(Debug)]
pub(super) struct Ring {
    memory: MmapRaw,
    /// The slot of the oldest call.
    head: usize,
    /// The area of each call, oldest first.
    areas: VecDeque<u32>,
    /// Calls take the lowest free area, so that few pages are ever touched.
    used_areas: u32,
    log_version: u32,
}

fn word(value: usize) -> u32 {
    u32::try_from(value).expect("sizes in the ring fit 32 bits")
}

/// Clears a word that the handler sets before it waits on it. True if it was set.
fn release(flag: &AtomicU32) -> bool {
    let is_set = flag.load(SeqCst) != 0;
    if is_set {
        flag.store(0, SeqCst);
        // SAFETY: the address is of a live, aligned word.
        unsafe { libc::syscall(libc::SYS_futex, flag.as_ptr(), libc::FUTEX_WAKE, 1) };
    }
    is_set
}

impl Ring {
    /// Also returns the file for the handler to map.
    pub(super) fn create(spin_us: u16) -> io::Result<(Self, File)> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create("manx-ring", flags)?);
        file.set_len((size_of::<Shared>() + SLOTS * AREA_BYTES) as u64)?;
        // Unsealed, a handler could shrink the file and fault the server.
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        let memory = MmapRaw::map_raw(&file)?;
        let ring = Self { memory, head: 0, areas: VecDeque::new(), used_areas: 0, log_version: 0 };
        ring.shared().version.store(VERSION, Relaxed);
        ring.shared().area_bytes.store(word(AREA_BYTES), Relaxed);
        ring.shared().max_result_bytes.store(word(MAX_PAYLOAD_BYTES), Relaxed);
        ring.shared().spin_ns.store(u32::from(spin_us) * 1000, Relaxed);
        ring.shared().brief_ns.store(BRIEF_STRETCH.subsec_nanos(), Relaxed);
        Ok((ring, file))
    }

    /// Has the handler connect to the API from `own`.
    pub(super) fn set_addresses(&self, api: SocketAddrV4, own: Ipv4Addr) {
        self.shared().api_address.store(api.ip().to_bits().to_be(), Relaxed);
        self.shared().api_port.store(api.port().to_be().into(), Relaxed);
        self.shared().own_address.store(own.to_bits().to_be(), Relaxed);
    }

    /// Has the handler install its filter when it attaches, and wait for [`Self::confirm_filter`].
    pub(super) fn ask_for_filter(&self, watches_reads: bool) {
        let filter = if watches_reads { FILTER_WRITES_AND_READS } else { FILTER_WRITES };
        self.shared().filter.store(filter, SeqCst);
    }

    /// The number of the filter's listener in the handler, once it has tried to make one.
    pub(super) fn listener(&self) -> Option<io::Result<i32>> {
        match self.shared().listener.load(SeqCst) {
            0 => None,
            errno @ ..0 => Some(Err(io::Error::from_raw_os_error(errno.saturating_neg()))),
            number => Some(Ok(number - 1)),
        }
    }

    pub(super) fn confirm_filter(&self) {
        release(&self.shared().filter);
    }

    /// How many of the oldest calls have replies that have not been taken.
    pub(super) fn finished(&self) -> usize {
        (0..self.areas.len()).take_while(|&at| self.slot(at).state.load(SeqCst) == DONE).count()
    }

    pub(super) fn post(
        &mut self,
        id: ActivationId,
        [payload, variables]: [&[u8]; 2],
        deadline_epoch_ms: u64,
        brief_stretches: u32,
    ) {
        assert!(self.areas.len() < SLOTS && payload.len() + variables.len() < AREA_BYTES);
        let area = self.used_areas.trailing_ones();
        for (offset, bytes) in [(0, payload), (payload.len() + 1, variables)] {
            // SAFETY: the area lies within the mapping, and both parts fit it.
            unsafe {
                self.area(area).add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
            };
        }
        let slot = self.slot(self.areas.len());
        slot.area.store(area, Relaxed);
        slot.length.store(word(payload.len()), Relaxed);
        slot.variables_length.store(word(variables.len()), Relaxed);
        slot.deadline_epoch_ms.store(deadline_epoch_ms, Relaxed);
        slot.blocked_ns.store(0, Relaxed);
        slot.blocks.store(0, Relaxed);
        slot.brief_stretches.store(brief_stretches, Relaxed);
        slot.cpu.store(0, Relaxed);
        slot.long_stretches.store(0, Relaxed);
        for (cell, digits) in slot.activation_id.iter().zip(id.to_hex().chunks_exact(8)) {
            cell.store(u64::from_ne_bytes(digits.try_into().expect("8 bytes")), Relaxed);
        }
        slot.state.store(POSTED, SeqCst);
        self.used_areas |= 1 << area;
        self.areas.push_back(area);
    }

    /// Makes sure that the handler notices what has been posted, unless it is in its event loop.
    pub(super) fn wake(&self) -> Sleep {
        let sleeping = &self.shared().sleeping;
        let is_in_loop = sleeping.load(SeqCst) == IN_EVENT_LOOP;
        if is_in_loop {
            sleeping.store(0, SeqCst);
            Sleep::InEventLoop
        } else if release(sleeping) {
            Sleep::OnFutex
        } else {
            Sleep::Awake
        }
    }

    /// The call in progress has woken and waits for [`Self::grant`].
    pub(super) fn is_asking(&self) -> bool {
        self.shared().asking.load(SeqCst) != 0
    }

    pub(super) fn grant(&self) {
        release(&self.shared().asking);
    }

    /// Takes back the newest call. False if the handler has begun it.
    pub(super) fn recall(&mut self) -> bool {
        let Some(last) = self.areas.len().checked_sub(1) else { return false };
        let is_recalled =
            self.slot(last).state.compare_exchange(POSTED, EMPTY, SeqCst, SeqCst).is_ok();
        if is_recalled {
            self.used_areas &= !(1 << self.areas[last]);
            self.areas.pop_back();
        }
        is_recalled
    }

    /// The oldest call's reply, if it is ready.
    pub(super) fn take_reply(&mut self) -> Option<Reply> {
        let area = *self.areas.front()?;
        let slot = self.slot(0);
        if slot.state.load(SeqCst) != DONE {
            return None;
        }
        let length = slot.length.load(Relaxed) as usize;
        let reply = Reply {
            status: slot.status.load(Relaxed),
            body: (length <= MAX_PAYLOAD_BYTES).then(|| self.copy_out(area, length)).ok_or(length),
            started: Duration::from_nanos(slot.started_ns.load(Relaxed)),
            finished: Duration::from_nanos(slot.finished_ns.load(Relaxed)),
            blocked: Duration::from_nanos(slot.blocked_ns.load(Relaxed)),
            stretches: Stretches {
                blocks: slot.blocks.load(Relaxed),
                long: slot.long_stretches.load(Relaxed),
            },
            log_end: slot.log_end.each_ref().map(|end| end.load(Relaxed)),
        };
        slot.state.store(EMPTY, Relaxed);
        self.head = (self.head + 1) % SLOTS;
        self.used_areas &= !(1 << area);
        self.areas.pop_front();
        Some(reply)
    }

    /// Call this before looking at the ring; anything that happens later then rings the bell.
    pub(super) fn arm_bell(&self) {
        self.shared().bell_armed.store(1, SeqCst);
    }

    pub(super) fn disarm_bell(&self) {
        self.shared().bell_armed.store(0, SeqCst);
    }

    /// Whether blocking and waking ring the bell too.
    pub(super) fn set_watched(&self, is_watched: bool) {
        self.shared().watched.store(is_watched.into(), SeqCst);
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.shared().blocked_since_ns.load(SeqCst) != 0
    }

    /// Where the call in progress has started or woken, if it has since this was last asked.
    pub(super) fn take_core(&self) -> Option<CoreId> {
        (self.slot(0).cpu.swap(0, Relaxed) as usize).checked_sub(1).map(CoreId)
    }

    /// How often the call in progress has blocked and woken.
    pub(super) fn blocks(&self) -> u32 {
        self.slot(0).blocks.load(SeqCst)
    }

    /// How long the call in progress has spent blocked.
    pub(super) fn blocked_so_far(&self, now: Duration) -> Duration {
        let current = match self.shared().blocked_since_ns.load(SeqCst) {
            0 => Duration::ZERO,
            since_ns => now.saturating_sub(Duration::from_nanos(since_ns)),
        };
        current + Duration::from_nanos(self.slot(0).blocked_ns.load(Relaxed))
    }

    /// Runs `read`, which returns the stream's new total, so that the handler never sees bytes
    /// that have left the pipe and are not yet in the total.
    pub(super) fn read_log(&mut self, stream: usize, read: impl FnOnce() -> u64) {
        self.shared().log_version.store(self.log_version.wrapping_add(1), SeqCst);
        self.shared().log_read[stream].store(read(), SeqCst);
        self.log_version = self.log_version.wrapping_add(2);
        self.shared().log_version.store(self.log_version, SeqCst);
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is page-aligned, cannot shrink, and begins with a `Shared`, for
        // which any bytes are valid and every field of which is atomic.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    fn slot(&self, position: usize) -> &Slot {
        &self.shared().slots[(self.head + position) % SLOTS]
    }

    fn area(&self, area: u32) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(size_of::<Shared>() + area as usize * AREA_BYTES)
    }

    fn copy_out(&self, area: u32, length: usize) -> Vec<u8> {
        let mut copy = Vec::with_capacity(length);
        // SAFETY: `length` is within both the area and the vector's capacity. The handler may
        // write meanwhile, which changes only which bytes arrive; no reference to them is made.
        unsafe {
            self.area(area).copy_to_nonoverlapping(copy.as_mut_ptr(), length);
            copy.set_len(length);
        }
        copy
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_handler_cannot_resize_its_ring() {
        let (_ring, file) = Ring::create(0).unwrap();
        assert!(file.set_len(0).is_err());
    }

    #[test]
    fn scribbling_yields_at_most_one_bounded_reply_for_each_call() {
        let (mut ring, file) = Ring::create(0).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let (mut posted, mut ended) = (0, 0);
        for _ in 0..2000 {
            if posted - ended < SLOTS {
                ring.post(ActivationId { serial: 1, node: 1, salt: 1 }, [b"{}", b""], 0, 0);
                posted += 1;
            }
            let mut noise =
                || random.choice([EMPTY, POSTED, DONE, DONE, u32::MAX, 1 << 20]).unwrap();
            let page: Vec<u8> =
                (0..size_of::<Shared>() / 4).flat_map(|_| noise().to_ne_bytes()).collect();
            file.write_all_at(&page, 0).unwrap();
            ended += usize::from(ring.recall());
            while let Some(reply) = ring.take_reply() {
                assert!(reply.body.unwrap_or_default().len() <= MAX_PAYLOAD_BYTES);
                ended += 1;
            }
            assert_eq!(posted - ended, ring.areas.len());
        }
        assert!(ended > 500);
    }
}
