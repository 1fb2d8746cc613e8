//! Counts and caps the bytes that a cgroup sends, with a BPF program on its sockets' packets.
//!
//! The program can only pass a packet or refuse it. Each packet that passes puts the group in
//! *debt* for the time that it takes at the capped rate, and packets are refused during a debt.
//!
//! TCP keeps a refused packet, slows down, and tries again at the next acknowledgement. But if it
//! has nothing in flight, it waits 200 ms for a timer, and a plain token bucket then gives it a
//! hundredth of the cap. So one connection at a time, the *borrower*, may run up a debt of about
//! that wait. It sends only when it has next to nothing in flight, and so builds no queue.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};

use super::bpf::{self, Address, Line};
use crate::clock::monotonic_ns;

const MILLISECOND_NS: i32 = 1_000_000;
/// Any packet passes while the debt is under this.
const BURST_NS: i32 = 2 * MILLISECOND_NS;
/// The borrower's largest debt: a little over TCP's wait, so that none of the cap goes unused.
const LOAN_NS: i32 = 220 * MILLISECOND_NS;
/// Another connection may become the borrower once the last has sent nothing for this long.
const HANDOVER_NS: i32 = 20 * MILLISECOND_NS;
/// Small packets, such as acknowledgements and DNS queries, pass until the debt is this large.
const MAX_DEBT_NS: i32 = 500 * MILLISECOND_NS;
const SMALL_BYTES: i32 = 256;

/// Loopback has this index in every network namespace.
const LOOPBACK_INDEX: i32 = 1;
const PASS: i32 = 1;
/// Drops the packet as a full queue would. After a plain drop, a UDP sender would get EPERM.
const REFUSE_AS_CONGESTED: i32 = 2;

/// What the program and the agent share. Times are on the monotonic clock.
#[repr(C)]
struct State {
    /// Zero means no cap.
    bytes_per_second: AtomicU64,
    sent_bytes: AtomicU64,
    refused_at_ns: AtomicU64,
    debt_ends_at_ns: AtomicU64,
    /// The cookie of its socket.
    borrower: AtomicU64,
    borrowed_at_ns: AtomicU64,
}

/// R6 is the packet, R7 the state, R8 the time and R9 the debt.
fn program(map: RawFd) -> Vec<Line> {
    use bpf::Comparison::{Above, AtLeast, AtMost, Below, Equal};
    use bpf::Helper::{FullSocket, MonotonicNs, SocketCookie, TcpSocket};
    use bpf::Line::*;
    use bpf::Operand::{Number, Register};
    use bpf::Register::{R0, R1, R6, R7, R8, R9, Stack};

    // Fields of `struct __sk_buff`, and of `struct bpf_tcp_sock` while R0 points to one.
    let [length, interface, segments, socket] = [0, 40, 164, 168].map(|at| Address(R6, at));
    let packets_out = Address(R0, 44);
    let in_flight = Address(Stack, -8);
    let state = |offset| Address(R7, i16::try_from(offset).expect("the state is small"));
    let cap = state(offset_of!(State, bytes_per_second));
    let debt_end = state(offset_of!(State, debt_ends_at_ns));
    let borrower = state(offset_of!(State, borrower));
    let borrowed_at = state(offset_of!(State, borrowed_at_ns));
    vec![
        Set(R6, Register(R1)),
        Load32(R0, interface),
        JumpIf(R0, Equal, Number(LOOPBACK_INDEX), "pass"),
        SetToMapValue(R7, map),
        Load64(R0, cap),
        JumpIf(R0, Equal, Number(0), "count"),
        Call(MonotonicNs),
        Set(R8, Register(R0)),
        Load64(R9, debt_end),
        JumpIf(R9, AtLeast, Register(R8), "find the debt"),
        Store64(debt_end, R8),
        Set(R9, Register(R8)),
        Label("find the debt"),
        Subtract(R9, R8),
        JumpIf(R9, AtMost, Number(BURST_NS), "charge"),
        Load32(R0, length),
        JumpIf(R0, Above, Number(SMALL_BYTES), "refuse all but TCP"),
        JumpIf(R9, Below, Number(MAX_DEBT_NS), "charge"),
        Label("refuse all but TCP"),
        Load64(R1, socket),
        JumpIf(R1, Equal, Number(0), "refuse"),
        Call(FullSocket),
        JumpIf(R0, Equal, Number(0), "refuse"),
        Set(R1, Register(R0)),
        Call(TcpSocket),
        JumpIf(R0, Equal, Number(0), "refuse"),
        // A second segment may follow a first, because a receiver is slow to acknowledge just one.
        Load32(R0, packets_out),
        JumpIf(R0, Above, Number(1), "refuse"),
        Store64(in_flight, R0),
        JumpIf(R9, AtLeast, Number(LOAN_NS), "refuse all but a probe"),
        Set(R1, Register(R6)),
        Call(SocketCookie),
        Load64(R1, borrower),
        JumpIf(R0, Equal, Register(R1), "lend"),
        Load64(R1, borrowed_at),
        Add(R1, Number(HANDOVER_NS)),
        JumpIf(R8, Below, Register(R1), "refuse all but a probe"),
        Label("lend"),
        Store64(borrower, R0),
        Store64(borrowed_at, R8),
        Jump("charge"),
        // TCP's timer sends one segment, and ends the connection if 15 in a row are refused.
        Label("refuse all but a probe"),
        Load64(R0, in_flight),
        JumpIf(R0, Above, Number(0), "refuse"),
        Load32(R0, segments),
        JumpIf(R0, Above, Number(1), "refuse"),
        JumpIf(R9, AtLeast, Number(MAX_DEBT_NS), "count"),
        Label("charge"),
        Load32(R0, length),
        Multiply(R0, Number(1000 * MILLISECOND_NS)),
        Load64(R1, cap),
        Divide(R0, R1),
        AtomicAdd64(debt_end, R0),
        Label("count"),
        Load32(R0, length),
        AtomicAdd64(state(offset_of!(State, sent_bytes)), R0),
        Label("pass"),
        Set(R0, Number(PASS)),
        Exit,
        Label("refuse"),
        Store64(state(offset_of!(State, refused_at_ns)), R8),
        Set(R0, Number(REFUSE_AS_CONGESTED)),
        Exit,
    ]
}

#[derive(Debug, thiserror::Error)]
pub enum LimiterError {
    #[error("cannot open the cgroup: {0}")]
    NoGroup(io::Error),
    #[error(
        "the kernel refused a BPF program for cgroups: {0}. That needs CONFIG_CGROUP_BPF, the bpf \
         system call, CAP_SYS_ADMIN and CAP_NET_ADMIN"
    )]
    Refused(#[from] io::Error),
}

/// It covers the sockets that were opened in the group or below it. The kernel detaches the
/// program when this is dropped or the process dies.
#[derive(Debug)]
pub struct Limiter {
    memory: MmapRaw,
    _link: OwnedFd,
}

impl Limiter {
    /// Starts counting, with no cap. `group` is in the v2 tree.
    pub fn attach(group: &Path) -> Result<Self, LimiterError> {
        let group = File::open(group).map_err(LimiterError::NoGroup)?;
        let map = bpf::create_map(size_of::<State>())?;
        let memory = MmapOptions::new().len(size_of::<State>()).map_raw(&map)?;
        let link = bpf::attach_to_egress(group, &program(map.as_raw_fd()))?;
        Ok(Self { memory, _link: link })
    }

    fn state(&self) -> &State {
        // SAFETY: the mapping starts a page and is large enough, and any bits are valid atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    pub fn set_cap(&self, bytes_per_second: Option<u64>) {
        let cap = bytes_per_second.map_or(0, |cap| cap.max(1));
        self.state().bytes_per_second.store(cap, Ordering::Relaxed);
    }

    pub fn cap(&self) -> Option<u64> {
        Some(self.state().bytes_per_second.load(Ordering::Relaxed)).filter(|&cap| cap > 0)
    }

    /// Since the start, with IP headers and without loopback.
    pub fn sent_bytes(&self) -> u64 {
        self.state().sent_bytes.load(Ordering::Relaxed)
    }

    pub fn has_refused_within(&self, time: Duration) -> bool {
        let refused_at = self.state().refused_at_ns.load(Ordering::Relaxed);
        Duration::from_nanos(monotonic_ns().saturating_sub(refused_at)) < time
    }
}
