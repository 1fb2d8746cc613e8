//! libmanxflow's traces, as the steps that the model takes.

use std::collections::HashMap;
use std::path::Path;

use manx_flow::Flow;

use super::path::Step;
use crate::settings::Accelerator::{self, *};

/// Each trace's lines, as words. libmanxflow has checked them.
#[derive(Debug)]
pub(crate) struct Traces(HashMap<String, Vec<Vec<String>>>);

/// An `if` or a `fork` that a line is in.
#[derive(Clone, Copy, PartialEq)]
enum Arm {
    Taken,
    Skipped,
    IfCompressed,
    IfPlain,
}

fn accelerators(stage: &str) -> &'static [Accelerator] {
    match stage {
        "send" | "receive" => &[Tcp],
        "encrypt" => &[Encr],
        "decrypt" => &[Decr],
        "rpc-call" | "rpc-reply" | "rpc-error" | "rpc-read" => &[Rpc],
        "serialize" => &[Ser],
        "parse" => &[Dser],
        "convert" => &[Dser, Ser],
        "deflate" | "gzip" | "zstd" => &[Cmp],
        "inflate" | "gunzip" | "unzstd" => &[Dcmp],
        "balance" => &[Ldb],
        _ => &[],
    }
}

fn links_to(line: &[String], name: &str) -> bool {
    line[0] == "link" && line[1] == name
}

/// Whether the first arm of the `if` that these lines follow links to a trace.
fn leads_to(lines: &[Vec<String>], name: &str) -> bool {
    let mut depth = 0;
    let mut arm = lines.iter().take_while(|line| {
        let is_over = depth == 0 && ["else", "end"].contains(&&*line[0]);
        depth += i32::from(["if", "fork"].contains(&&*line[0])) - i32::from(line[0] == "end");
        !is_over
    });
    arm.any(|line| links_to(line, name))
}

impl Traces {
    /// The built-in traces, under those of the file.
    pub(crate) fn read(file: Option<&Path>) -> Result<Self, manx_flow::Error> {
        let flow = Flow::open(&["devices=none", "inline_bytes=1G"])?;
        file.map(|file| flow.load(file)).transpose()?;
        let words = |line: &str| line.split(' ').map(String::from).collect();
        let lines = |name: &str| Ok((name.into(), flow.find(name)?.steps().map(words).collect()));
        flow.names().map(lines).collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// It starts by receiving, and another trace links to it.
    pub(crate) fn is_reply(&self, name: &str) -> bool {
        self.0[name][0][0] == "receive"
            && self.0.values().flatten().any(|line| links_to(line, name))
    }

    /// A path lists the traces that links lead to, so `next` settles which way a branch goes.
    pub(crate) fn steps(&self, name: &str, next: &str) -> Vec<Step> {
        let (lines, mut steps, mut arms) = (&self.0[name], Vec::new(), Vec::new());
        let mut forks = Vec::new();
        for (index, line) in lines.iter().enumerate() {
            let words: Vec<_> = line.iter().map(String::as_str).collect();
            let (is_compressed, is_plain) =
                (arms.contains(&Arm::IfCompressed), arms.contains(&Arm::IfPlain));
            let is_reached = !(arms.contains(&Arm::Skipped) || is_compressed && is_plain);
            // Before the first stage it is the core that decides, and not a dispatcher.
            if is_reached && ["if", "dispatch"].contains(&words[0]) && index > 0 {
                steps.push(Step::Branch);
            }
            match words[..] {
                ["if", "compressed"] => arms.push(Arm::IfCompressed),
                ["if", "not", "compressed"] => arms.push(Arm::IfPlain),
                ["if", ..] if leads_to(&lines[index + 1..], next) => arms.push(Arm::Taken),
                ["if", ..] => arms.push(Arm::Skipped),
                ["fork", ..] => {
                    forks.push(arms.len());
                    arms.push(Arm::Taken);
                }
                ["else"] => arms.last_mut().into_iter().for_each(|arm| *arm = arm.opposite()),
                ["end"] => {
                    arms.pop();
                    forks.retain(|&depth| depth < arms.len());
                }
                _ if !is_reached => {}
                ["link" | "dispatch" | "fail", ..] if is_compressed || is_plain => {}
                ["link" | "dispatch" | "fail", ..] => match forks.last() {
                    Some(&depth) => arms[depth] = Arm::Skipped,
                    None => break,
                },
                _ => {
                    steps.extend((words[0] == "receive" && index > 0).then_some(Step::Wait));
                    steps.extend(accelerators(words[0]).is_empty().then_some(Step::Transform));
                    steps.extend(accelerators(words[0]).iter().map(|&each| match () {
                        () if is_compressed => Step::IfCompressed(each),
                        () if is_plain => Step::IfPlain(each),
                        () => Step::Stage(each),
                    }));
                }
            }
        }
        steps
    }
}

impl Arm {
    fn opposite(self) -> Self {
        match self {
            Self::Taken => Self::Skipped,
            Self::Skipped => Self::Taken,
            Self::IfCompressed => Self::IfPlain,
            Self::IfPlain => Self::IfCompressed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Step::{Branch, IfCompressed, Stage, Transform};
    use super::*;

    #[test]
    fn a_miss_takes_the_arm_that_links_to_the_next_trace() {
        let traces = Traces::read(None).unwrap();
        let receive = [Stage(Tcp), Stage(Decr), Stage(Dser), Branch];
        let (hit, miss) = (traces.steps("T5", "T2"), traces.steps("T5", "T6"));
        assert_eq!(hit, [&receive[..], &[Branch, IfCompressed(Dcmp), Stage(Ldb)]].concat());
        assert_eq!(miss, [receive, [Transform, Stage(Ser), Stage(Encr), Stage(Tcp)]].concat());
        let replies = (1..=12).filter(|number| traces.is_reply(&format!("T{number}")));
        assert_eq!(Vec::from_iter(replies), [5, 6, 7, 10, 12]);
    }
}
