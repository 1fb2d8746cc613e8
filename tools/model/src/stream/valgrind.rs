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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_logs_become_traces_that_read_back_and_damage_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let instructions = |trace: &[u8]| {
            std::fs::write(&file, trace).unwrap();
            let mut found = 0;
            let visit = |access: Access, _| {
                found += u64::from(access.kind == Kind::Instruction);
                Ok(())
            };
            crate::stream::trace_file::read(file.path(), visit).ok().map(|()| found)
        };
        let converted = |log: &[u8]| {
            let mut trace = Vec::new();
            (convert(log, &mut trace, 0..u64::MAX, |_| ()).unwrap(), trace)
        };
        let log = "==1== note\nI  0401ab70,3\n S 1ffefffd58,8\nI  0401ab73,5\n M 04020000,4\n";
        manx_mutate::bytes(&[log], |log| {
            let (count, trace) = converted(log);
            assert_eq!(instructions(&trace), Some(count));
            count > 0
        });
        manx_mutate::bytes(&[converted(log.as_bytes()).1], |trace| {
            instructions(trace).inspect(|&found| assert_eq!(found, 2)).is_some()
        });
    }
}
