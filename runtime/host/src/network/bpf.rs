//! Assembles a BPF program, and attaches it to the packets that a cgroup sends.
//!
//! The numbers are those of `linux/bpf.h`. The loaders on crates.io take compiled objects, and a
//! compiler for BPF would be a large thing to require for one short program.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

const MAP_CREATE: i32 = 0;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_ARRAY: u32 = 2;
const F_MMAPABLE: u32 = 1 << 10;
const PROG_TYPE_CGROUP_SKB: u32 = 8;
const CGROUP_INET_EGRESS: u32 = 1;
const PSEUDO_MAP_VALUE: u8 = 2;

/// A call takes its argument in R1, returns in R0, and keeps R6 to R9. `Stack` is the stack's top.
#[derive(Clone, Copy)]
pub(super) enum Register {
    R0,
    R1,
    R6 = 6,
    R7,
    R8,
    R9,
    Stack,
}

#[derive(Clone, Copy)]
pub(super) enum Operand {
    Register(Register),
    Number(i32),
}

/// An address, as a register and an offset from it.
#[derive(Clone, Copy)]
pub(super) struct Address(pub Register, pub i16);

/// Comparisons are unsigned.
#[derive(Clone, Copy)]
pub(super) enum Comparison {
    Equal = 0x10,
    Above = 0x20,
    AtLeast = 0x30,
    Below = 0xa0,
    AtMost = 0xb0,
}

#[derive(Clone, Copy)]
pub(super) enum Helper {
    MonotonicNs = 5,
    SocketCookie = 46,
    FullSocket = 95,
    TcpSocket = 96,
}

/// One instruction, or a label. The destination comes first.
#[derive(Clone, Copy)]
pub(super) enum Line {
    Label(&'static str),
    Set(Register, Operand),
    /// Takes the address of the one value in an array map.
    SetToMapValue(Register, RawFd),
    Add(Register, Operand),
    Subtract(Register, Register),
    Multiply(Register, Operand),
    Divide(Register, Register),
    Load32(Register, Address),
    Load64(Register, Address),
    Store64(Address, Register),
    AtomicAdd64(Address, Register),
    Jump(&'static str),
    JumpIf(Register, Comparison, Operand, &'static str),
    Call(Helper),
    /// Returns R0.
    Exit,
}

type Instruction = [u8; 8];

fn encode(code: u8, destination: u8, source: u8, offset: i16, number: i32) -> Instruction {
    let ([o0, o1], [n0, n1, n2, n3]) = (offset.to_le_bytes(), number.to_le_bytes());
    [code, destination | (source << 4), o0, o1, n0, n1, n2, n3]
}

fn encode_with(code: u8, destination: Register, operand: Operand, offset: i16) -> Instruction {
    match operand {
        Operand::Register(source) => encode(code | 8, destination as u8, source as u8, offset, 0),
        Operand::Number(number) => encode(code, destination as u8, 0, offset, number),
    }
}

impl Line {
    /// How many instructions it becomes.
    fn length(&self) -> i16 {
        match self {
            Self::Label(_) => 0,
            Self::SetToMapValue(..) => 2,
            _ => 1,
        }
    }
}

/// Jumps go forwards only. One to a missing label leaves the program, and the kernel rejects that.
fn assemble(lines: &[Line]) -> Vec<Instruction> {
    let mut program = Vec::new();
    for (at, &line) in lines.iter().enumerate() {
        let distance_to = |wanted| {
            let is_wanted = |line: &&Line| matches!(line, Line::Label(name) if *name == wanted);
            lines[at + 1..].iter().take_while(|line| !is_wanted(line)).map(Line::length).sum()
        };
        let instruction = match line {
            Line::Label(_) => continue,
            Line::Set(to, from) => encode_with(0xb7, to, from, 0),
            Line::SetToMapValue(to, map) => {
                program.push(encode(0x18, to as u8, PSEUDO_MAP_VALUE, 0, map));
                Instruction::default()
            }
            Line::Add(to, more) => encode_with(0x07, to, more, 0),
            Line::Subtract(to, by) => encode_with(0x17, to, Operand::Register(by), 0),
            Line::Multiply(to, by) => encode_with(0x27, to, by, 0),
            Line::Divide(to, by) => encode_with(0x37, to, Operand::Register(by), 0),
            Line::Load32(to, from) => encode(0x61, to as u8, from.0 as u8, from.1, 0),
            Line::Load64(to, from) => encode(0x79, to as u8, from.0 as u8, from.1, 0),
            Line::Store64(to, from) => encode(0x7b, to.0 as u8, from as u8, to.1, 0),
            Line::AtomicAdd64(to, from) => encode(0xdb, to.0 as u8, from as u8, to.1, 0),
            Line::Jump(label) => encode(0x05, 0, 0, distance_to(label), 0),
            Line::JumpIf(left, comparison, right, label) => {
                encode_with(0x05 | comparison as u8, left, right, distance_to(label))
            }
            Line::Call(helper) => encode(0x85, 0, 0, 0, helper as i32),
            Line::Exit => encode(0x95, 0, 0, 0, 0),
        };
        program.push(instruction);
    }
    program
}

/// Runs a command that returns a new descriptor.
///
/// # Safety
///
/// `request` must be the start of that command's member of `union bpf_attr`, with no padding, and
/// every address in it must be live.
unsafe fn bpf<T>(command: i32, request: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the request, and nothing else owns the new descriptor.
    unsafe {
        let result = libc::syscall(libc::SYS_bpf, command, &raw const *request, size_of::<T>());
        let descriptor = RawFd::try_from(Errno::result(result)?).map_err(io::Error::other)?;
        Ok(OwnedFd::from_raw_fd(descriptor))
    }
}

fn unsigned(number: impl TryInto<u32>) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

/// An array with one value of that size, which is zeroed and can be mapped into memory.
pub(super) fn create_map(bytes: usize) -> io::Result<OwnedFd> {
    let (key_bytes, entries) = (4, 1);
    // SAFETY: these are the command's first five fields.
    unsafe { bpf(MAP_CREATE, &[MAP_TYPE_ARRAY, key_bytes, unsigned(bytes), entries, F_MMAPABLE]) }
}

#[derive(Default)]
#[repr(C)]
struct LoadRequest {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    licence: u64,
    log_version_and_flags: [u32; 6],
    name: [u8; 16],
    device: u32,
    attach_type: u32,
}

/// The program stays attached for as long as the returned link is open.
pub(super) fn attach_to_egress(group: impl AsFd, lines: &[Line]) -> io::Result<OwnedFd> {
    let instructions = assemble(lines);
    let request = LoadRequest {
        program_type: PROG_TYPE_CGROUP_SKB,
        instruction_count: unsigned(instructions.len()),
        instructions: instructions.as_ptr() as u64,
        licence: c"".as_ptr() as u64,
        name: *b"manx_egress\0\0\0\0\0",
        attach_type: CGROUP_INET_EGRESS,
        ..LoadRequest::default()
    };
    // SAFETY: the struct is laid out as the command's fields are, and `instructions` outlives it.
    let program = unsafe { bpf(PROG_LOAD, &request) }?;
    let [program_fd, group_fd] = [program.as_fd(), group.as_fd()].map(|it| it.as_raw_fd());
    // SAFETY: these are the command's first three fields.
    unsafe { bpf(LINK_CREATE, &[unsigned(program_fd), unsigned(group_fd), CGROUP_INET_EGRESS]) }
}
