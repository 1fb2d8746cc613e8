//! A stream from a real program's trace.
//!
//! A branch is an instruction that is ever followed by a jump. A page that is ever written is private.

use std::io;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use super::trace_file::{self, Access, Kind};
use super::{Cursor, DIRTY, SHARED, Sink};
use crate::ModelError;
use crate::numbers::{scramble, small};
use crate::settings::LINE_BYTES;

const PAGE_BYTES: u64 = 4096;
/// Each takes 8 bytes.
const MAX_EVENTS: usize = 250_000_000;
/// Tags keep this many low bits, which choose the set. The rest are renumbered.
const KEPT_BITS: u32 = 20;

#[derive(Clone, Copy, Debug)]
enum Event {
    Fetch(u32),
    Data(u32, u8),
    CodePage(u32),
    DataPage(u32, u8),
    Branch(u32, bool),
}

#[derive(Debug)]
pub(crate) struct Recorded {
    events: Vec<Event>,
    pub(crate) instructions: u64,
}

/// What needs the whole trace to be known.
#[derive(Default)]
struct Survey {
    branches: FxHashSet<u64>,
    written_pages: FxHashSet<u64>,
    instructions: u64,
}

#[derive(Default)]
struct Builder {
    survey: Survey,
    sampling: u64,
    regions: FxHashMap<u64, u32>,
    events: Vec<Event>,
    last_instruction: u64,
    /// A repeat of any of these would hit and change nothing.
    last_code_line: u64,
    last_code_page: u64,
    last_data_page: u64,
}

impl Builder {
    /// `None` for a line, a page or a branch that is not in the sample.
    fn tag(&mut self, number: u64) -> Option<u32> {
        if number % self.sampling != 0 {
            return None;
        }
        let (number, next) = (number / self.sampling, small(self.regions.len()));
        let region = *self.regions.entry(number >> KEPT_BITS).or_insert(next);
        Some((region << KEPT_BITS) | small(number & ((1 << KEPT_BITS) - 1)))
    }

    fn emit(&mut self, number: u64, event: impl FnOnce(u32) -> Event) {
        let tag = self.tag(number);
        self.events.extend(tag.map(event));
    }

    fn add(&mut self, Access { kind, address, size }: Access, is_jump: bool) {
        let (page, lines) =
            (address / PAGE_BYTES, address / LINE_BYTES..=(address + size - 1) / LINE_BYTES);
        if kind == Kind::Instruction {
            let previous = std::mem::replace(&mut self.last_instruction, address);
            let site = scramble(previous);
            if self.survey.branches.contains(&previous) && u64::from(site) % self.sampling == 0 {
                self.events.push(Event::Branch(site / small(self.sampling), is_jump));
            }
            if std::mem::replace(&mut self.last_code_page, page) != page {
                self.emit(page, Event::CodePage);
            }
            for line in lines {
                if std::mem::replace(&mut self.last_code_line, line) != line {
                    self.emit(line, Event::Fetch);
                }
            }
            return;
        }
        let marks = match kind {
            Kind::Write => DIRTY,
            _ if self.survey.written_pages.contains(&page) => 0,
            _ => SHARED,
        };
        if std::mem::replace(&mut self.last_data_page, page) != page {
            self.emit(page, |tag| Event::DataPage(tag, marks));
        }
        lines.for_each(|line| self.emit(line, |tag| Event::Data(tag, marks)));
    }
}

impl Recorded {
    pub(crate) fn load(path: &Path, sampling: u32) -> Result<Self, ModelError> {
        Self::read(path, sampling).map_err(ModelError::reading(path))
    }

    fn read(path: &Path, sampling: u32) -> io::Result<Self> {
        let (mut survey, mut last) = (Survey::default(), 0);
        trace_file::read(path, |Access { kind, address, .. }, is_jump| {
            if kind == Kind::Instruction {
                let previous = std::mem::replace(&mut last, address);
                survey.branches.extend((is_jump && previous != 0).then_some(previous));
                survey.instructions += 1;
            } else if kind == Kind::Write {
                survey.written_pages.insert(address / PAGE_BYTES);
            }
            Ok(())
        })?;
        let mut builder = Builder { survey, sampling: sampling.into(), ..Builder::default() };
        trace_file::read(path, |access, is_jump| {
            builder.add(access, is_jump);
            match builder.events.len() {
                ..=MAX_EVENTS => Ok(()),
                _ => Err(io::Error::other("it is too long; record less, or raise `run.sampling`")),
            }
        })?;
        if builder.events.is_empty() || builder.survey.instructions == 0 {
            return Err(io::Error::other("it is too short; record more, or lower `run.sampling`"));
        }
        Ok(Self { events: builder.events, instructions: builder.survey.instructions })
    }

    pub(crate) fn steps(&self) -> usize {
        self.events.len()
    }

    /// Goes round to the start. Each step adds one access.
    pub(super) fn feed(&self, core: &mut impl Sink, cursor: &mut Cursor, mut steps: usize) {
        let moved = |tag: u32| tag.wrapping_add(cursor.space);
        while steps > 0 {
            let count = steps.min(self.events.len() - cursor.position);
            for &event in &self.events[cursor.position..][..count] {
                match event {
                    Event::Fetch(line) => core.fetch(moved(line)),
                    Event::Data(line, marks) => core.touch(moved(line), marks),
                    Event::CodePage(page) => core.translate(moved(page), SHARED, true),
                    Event::DataPage(page, marks) => core.translate(moved(page), marks, false),
                    Event::Branch(site, is_taken) => core.branch(moved(site), is_taken),
                }
            }
            cursor.position = (cursor.position + count) % self.events.len();
            steps -= count;
        }
    }
}
