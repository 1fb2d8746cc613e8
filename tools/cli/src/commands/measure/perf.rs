//! Counts through `perf stat`.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use super::Figure;
use crate::commands::subject::Tool;

const EVENTS: [&str; 6] =
    ["task-clock", "cycles", "instructions", "cache-references", "cache-misses", "branch-misses"];

/// In the order of [`EVENTS`]. The first is in milliseconds.
pub(super) type Counts = [Figure; EVENTS.len()];

pub(super) struct Perf {
    tool: Tool,
    file: PathBuf,
    _control: UnixStream,
}

impl Perf {
    /// Returns once it is counting.
    pub(super) fn attach(pid: i32, file: PathBuf) -> Result<Self, String> {
        let failed = |error| format!("cannot talk to perf: {error}");
        let (mut control, theirs) = UnixStream::pair().map_err(failed)?;
        control.write_all(b"enable\n").and(control.set_nonblocking(true)).map_err(failed)?;
        let answers = OwnedFd::from(theirs.try_clone().map_err(failed)?);
        let mut tool = Tool::start("perf", "linux-perf", |command| {
            command.args(["stat", "-x", ";", "--delay=-1", "--control", "fd:0,1"]);
            command.args(["-e", &EVENTS.join(","), "-p", &pid.to_string(), "-o"]).arg(&file);
            command.stdin(OwnedFd::from(theirs)).stdout(answers);
        })?;
        tool.wait_until(|| control.read(&mut [0; 16]).is_ok_and(|length| length > 0))?;
        Ok(Self { tool, file, _control: control })
    }
}

/// A hybrid CPU has a line for each kind of core, like `cpu_core/cycles/`, and a user who may not
/// count the kernel gets `cycles:u`.
fn count(text: &str, event: &str) -> Option<Figure> {
    let lines = text.lines().map(|line| Vec::from_iter(line.split(';')));
    let is_of_event = |name: &&str| name.split(['/', ':']).any(|part| part == event);
    let values = lines.filter(|it| it.get(2).is_some_and(is_of_event)).map(|fields| fields[0]);
    let values = Vec::from_iter(values);
    let total = values.iter().filter_map(|it| it.parse::<f64>().ok()).reduce(|sum, it| sum + it);
    Some(total.ok_or(match *values.first()? {
        "<not supported>" => "perf finds no such counter on this machine".into(),
        _ => "perf never had the counter while the command ran".into(),
    }))
}

pub(super) fn counts(perf: Result<Perf, String>) -> Counts {
    let read = perf.map(|Perf { mut tool, file, _control }| {
        tool.stop();
        (std::fs::read_to_string(file).unwrap_or_default(), tool.complaint())
    });
    EVENTS.map(|event| {
        let (text, complaint) = read.as_ref().map_err(String::clone)?;
        count(text, event).unwrap_or_else(|| Err(complaint.clone()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_of_core_add_up_and_what_was_not_counted_is_no_number() {
        let text = "# started\n\n70;;cpu_core/cycles/;9;100.00;;\n5;;cpu_atom/cycles/;9;100.00;;\n\
                    8;;instructions:u;9;100.00;;\n<not counted>;;cache-misses;0;0.00;;\n";
        assert_eq!(count(text, "cycles"), Some(Ok(75.0)));
        assert_eq!(count(text, "instructions"), Some(Ok(8.0)));
        assert!(count(text, "cache-misses").unwrap().is_err());
        assert_eq!(count(text, "branch-misses"), None);
    }

    #[test]
    fn fuzzed_reports_give_a_count_or_a_reason() {
        let report = "70;;cpu_core/cycles/;9;100.00;;\n<not counted>;;cycles:u;0;0.00;;\n";
        manx_mutate::text(&[report], |text| count(text, "cycles").is_some_and(|it| it.is_ok()));
    }
}
