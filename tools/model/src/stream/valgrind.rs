//! Turns the output of valgrind's `lackey` tool into a trace.

use std::io::{self, BufRead, Write};
use std::ops::Range;

use super::trace_file::{Access, Kind, Writer};

/// The log's descriptor follows.
pub const ARGUMENTS: [&str; 4] =
    ["--tool=lackey", "--trace-mem=yes", "--basic-counts=no", "--child-silent-after-fork=yes"];
const PROGRESS_STEP: u64 = 1 << 18;

/// A line is like `I  0401ab70,3` or ` S 1ffefffd58,8`. `M` reads and writes.
fn parse(line: &[u8]) -> Option<Access> {
    let (label, rest) = line.split_at_checked(3)?;
    let kind = match label {
        b"I  " => Kind::Instruction,
        b" L " => Kind::Read,
        b" S " | b" M " => Kind::Write,
        _ => return None,
    };
    let (address, size) = std::str::from_utf8(rest).ok()?.trim_end().split_once(',')?;
    Some(Access { kind, address: u64::from_str_radix(address, 16).ok()?, size: size.parse().ok()? })
}

/// Keeps the instructions whose numbers are in `wanted`. Returns how many it read, which is past
/// the end of `wanted` if the program has more.
pub fn convert(
    mut log: impl BufRead,
    trace: impl Write,
    wanted: Range<u64>,
    progress: impl Fn(u64),
) -> io::Result<u64> {
    let (mut writer, mut line, mut seen) = (Writer::new(trace)?, Vec::new(), 0);
    while seen <= wanted.end && log.read_until(b'\n', &mut line)? > 0 {
        if let Some(access) = parse(&line) {
            seen += u64::from(access.kind == Kind::Instruction);
            if seen > wanted.start && seen <= wanted.end {
                writer.add(access)?;
            }
            if seen % PROGRESS_STEP == 0 {
                progress(seen);
            }
        }
        line.clear();
    }
    writer.finish()?;
    Ok(seen)
}
