//! A trace in memory: its functions, and when each was called.

use std::cmp::Reverse;

#[derive(Debug)]
pub struct Trace {
    pub functions: Vec<Function>,
    /// From a midnight to its start.
    pub start_seconds: u64,
    pub seconds: f64,
}

#[derive(Debug)]
pub struct Function {
    pub app: String,
    pub name: String,
    /// As Azure names it, or empty.
    pub trigger: String,
    pub mib: Option<f64>,
    /// A call's mean duration.
    pub seconds: f64,
    pub calls: Calls,
}

/// In order, from the trace's start.
#[derive(Debug)]
pub enum Calls {
    /// Minutes, each with how many it had.
    Counted(Vec<(u32, u32)>),
    /// Seconds, each with the call's duration.
    Timed(Vec<(f64, f64)>),
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "spans are bounded")]
pub(super) fn whole(number: f64) -> u32 {
    number as u32
}

impl Function {
    pub(super) fn new(app: String, name: String, calls: Calls) -> Self {
        Self { app, name, trigger: String::new(), mib: None, seconds: 0.0, calls }
    }

    pub fn total(&self) -> u64 {
        match &self.calls {
            Calls::Counted(counts) => counts.iter().map(|&(_, count)| u64::from(count)).sum(),
            Calls::Timed(times) => times.len() as u64,
        }
    }

    /// Each call's start and duration, in seconds. A minute's calls are evenly spaced, and `phase`
    /// is how far into its space each comes.
    pub fn times(&self, phase: f64) -> Box<dyn Iterator<Item = (f64, f64)> + '_> {
        let spread = move |&(minute, count): &(u32, u32)| {
            let place = move |index| (f64::from(index) + phase) / f64::from(count);
            (0..count).map(move |index| ((f64::from(minute) + place(index)) * 60.0, self.seconds))
        };
        match &self.calls {
            Calls::Counted(counts) => Box::new(counts.iter().flat_map(spread)),
            Calls::Timed(times) => Box::new(times.iter().copied()),
        }
    }

    /// The windows that had calls, each with how many. Counts need windows of whole minutes.
    pub fn by_window(&self, seconds: u32) -> impl Iterator<Item = (u32, u32)> + '_ {
        let window = move |at: f64| whole(at / f64::from(seconds));
        let each: Box<dyn Iterator<Item = (u32, u32)>> = match &self.calls {
            Calls::Counted(counts) => Box::new(
                counts.iter().map(move |&(at, count)| (window(f64::from(at) * 60.0), count)),
            ),
            Calls::Timed(times) => Box::new(times.iter().map(move |&(at, _)| (window(at), 1))),
        };
        let mut each = each.peekable();
        std::iter::from_fn(move || {
            let (window, mut count) = each.next()?;
            while let Some((_, more)) = each.next_if(|&(other, _)| other == window) {
                count = count.saturating_add(more);
            }
            Some((window, count))
        })
    }
}

impl Trace {
    pub fn is_counted(&self) -> bool {
        self.functions.iter().any(|it| matches!(it.calls, Calls::Counted(_)))
    }

    pub fn windows(&self, seconds: u32) -> u32 {
        let windows = self.seconds / f64::from(seconds);
        // A last call may come at the very end.
        if self.is_counted() { whole(windows.ceil()) } else { whole(windows) + 1 }
    }

    /// Busiest first.
    pub fn keep_busiest(&mut self, count: usize) {
        self.functions.sort_by_cached_key(|function| Reverse(function.total()));
        self.functions.truncate(count);
    }

    pub fn keep_minutes(&mut self, minutes: u32) {
        self.seconds = self.seconds.min(f64::from(minutes) * 60.0);
        for function in &mut self.functions {
            match &mut function.calls {
                Calls::Counted(counts) => counts.retain(|&(minute, _)| minute < minutes),
                Calls::Timed(times) => times.retain(|&(at, _)| at < f64::from(minutes) * 60.0),
            }
        }
        self.functions.retain(|function| function.total() > 0);
    }
}
