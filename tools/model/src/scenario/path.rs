//! A service's path, such as `T1-CPU-4x(T9-T10)-CPU-T2`, and the steps that it compiles to.

use super::traces::Traces;
use crate::settings::Accelerator;

const MAX_STEPS: usize = 10_000;
const MAX_WIDTH: u32 = 1000;
const MAX_NESTING: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// One equal part of the service's own instructions.
    Cpu,
    /// For another server.
    Wait,
    Call(usize),
    /// The following steps, up to `end`, run this many times side by side.
    Fork {
        width: u32,
        end: usize,
    },
    Stage(Accelerator),
    /// A stage that only a compressed message takes.
    IfCompressed(Accelerator),
    IfPlain(Accelerator),
    /// What an output dispatcher does between two stages.
    Branch,
    Transform,
    NextTrace,
}

fn trace_number(word: &str) -> Option<u32> {
    word.strip_prefix('T')?.parse().ok()
}

pub(crate) fn is_service_name(word: &str) -> bool {
    let is_plain = word.chars().all(|it| it.is_alphanumeric() || it == '_');
    is_plain && !["", "CPU", "WAIT"].contains(&word) && trace_number(word).is_none()
}

pub(crate) fn compile(path: &str, services: &[&str], traces: &Traces) -> Result<Vec<Step>, String> {
    let spaced = path.replace(['-', ','], " ").replace('(', "( ").replace(')', " ) ");
    let words: Vec<_> = spaced.split_whitespace().collect();
    let (mut steps, mut open_forks) = (Vec::new(), Vec::new());
    let trace_named = |word: &str| {
        let name = trace_number(word).map_or(word.into(), |number| format!("T{number}"));
        let is_other = services.contains(&word) || ["CPU", "WAIT"].contains(&word);
        (traces.has(&name) && !is_other).then_some(name)
    };
    for (index, &word) in words.iter().enumerate() {
        if let Some(name) = trace_named(word) {
            let next = words[index + 1..].iter().find_map(|word| trace_named(word));
            let is_reply = traces.is_reply(&name);
            let is_settled =
                |step: &&Step| matches!(step, Step::Wait | Step::Call(_) | Step::Stage(_));
            if is_reply && steps.iter().rfind(is_settled) == Some(&Step::Stage(Accelerator::Tcp)) {
                steps.push(Step::Wait);
            }
            steps.extend(is_reply.then_some(Step::NextTrace));
            steps.extend(traces.steps(&name, &next.unwrap_or_default()));
        } else if trace_number(word).is_some() {
            return Err(format!("traces go from T1 to T12, not {word}"));
        } else if let Some(count) = word.strip_suffix("x(") {
            let width = count.parse().ok().filter(|width| (1..=MAX_WIDTH).contains(width));
            let width = width.ok_or(format!("`{word}` needs a count from 1 to {MAX_WIDTH}"))?;
            open_forks.push((steps.len(), width));
            steps.push(Step::Fork { width, end: 0 });
        } else if word == ")" {
            let (start, width) = open_forks.pop().ok_or("a `)` closes nothing")?;
            steps[start] = Step::Fork { width, end: steps.len() };
        } else {
            steps.push(match (word, services.iter().position(|&name| name == word)) {
                ("CPU", _) => Step::Cpu,
                ("WAIT", _) => Step::Wait,
                (_, Some(service)) => Step::Call(service),
                _ => return Err(format!("`{word}` is not CPU, WAIT, a trace, `Nx(` or a service")),
            });
        }
        if steps.len() > MAX_STEPS || open_forks.len() > MAX_NESTING {
            return Err(format!("it has over {MAX_STEPS} steps, or nests over {MAX_NESTING} deep"));
        }
    }
    match () {
        () if steps.is_empty() => Err("it is empty".into()),
        () if !open_forks.is_empty() => Err("a `(` is not closed".into()),
        () => Ok(steps),
    }
}

/// Each step, with how many times one request takes it.
pub(crate) fn repeats(steps: &[Step]) -> impl Iterator<Item = (Step, f64)> {
    let mut forks: Vec<(usize, f64)> = Vec::new();
    steps.iter().enumerate().map(move |(index, &step)| {
        forks.retain(|&(end, _)| index < end);
        let times = forks.iter().map(|(_, width)| width).product();
        if let Step::Fork { width, end } = step {
            forks.push((end, width.into()));
        }
        (step, times)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compile(path: &str, services: &[&str]) -> Result<Vec<Step>, String> {
        super::compile(path, services, &Traces::read(None).unwrap())
    }

    #[test]
    fn each_reply_follows_one_wait_or_call() {
        let waits = |path| {
            compile(path, &["db"]).unwrap().iter().filter(|&&step| step == Step::Wait).count()
        };
        assert_eq!(["T9-T10", "T9-CPU-T10", "T9-WAIT-T10", "T9-db-T10"].map(waits), [1, 1, 1, 0]);
        assert_eq!(compile("T4-T5-WAIT-T6", &[]), compile("T4-T5-T6", &[]));
    }

    #[test]
    fn the_published_paths_use_the_published_numbers_of_accelerators() {
        for (path, compressed, count) in [
            ("T1-CPU-4x(T9-T10)-CPU-3x(T9-T10)-CPU-T2", 1.0, 87.0),
            ("T1-CPU-T4-T5-CPU-T9-T10-CPU-T3", 0.5, 28.0),
            ("T1-CPU-T8-T7-CPU-T2", 1.0, 18.0),
            ("T1-CPU-3x(T8-T7)-CPU-T2", 0.0, 30.0),
            ("T1-CPU-T4-T5-T6-T7-CPU-T2", 0.0, 29.0),
            ("T1-CPU-T8-T7-CPU-T3", 1.0, 19.0),
            ("T1-CPU-T2", 0.0, 9.0),
            ("T1-CPU-T8-T7-CPU-T9-T10-CPU-T2", 0.0, 25.0),
        ] {
            let used = |(step, times)| match step {
                Step::Stage(_) => times,
                Step::IfCompressed(_) => times * compressed,
                _ => 0.0,
            };
            assert_eq!(
                repeats(&compile(path, &[]).unwrap()).map(used).sum::<f64>(),
                count,
                "{path}"
            );
        }
    }

    #[test]
    fn fuzzed_paths_that_compile_have_forks_that_end_within_them() {
        let traces = Traces::read(None).unwrap();
        manx_mutate::text(&["T1-CPU-4x(T9-db-T10-2x(WAIT))-CPU, T2"], |text| {
            let Ok(steps) = super::compile(text, &["db"], &traces) else { return false };
            for (index, (step, times)) in repeats(&steps).enumerate() {
                let ends_well = |end| index < end && end <= steps.len();
                assert!(times >= 1.0 && !matches!(step, Step::Fork { end, .. } if !ends_well(end)));
            }
            true
        });
    }
}
