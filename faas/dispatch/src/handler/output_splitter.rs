//! Divides what a handler prints among its calls.

use std::task::Context;

use faas_sandbox::output::{Log, MAX_PIPE_BYTES, Output, STREAMS};

use crate::ring::Ring;

/// Bytes read from a pipe that are not yet known to belong to a call.
#[derive(Debug, Default)]
struct Unassigned {
    bytes: Vec<u8>,
    /// The stream's offset just past them.
    end: u64,
}

impl Unassigned {
    fn read_chunk(&mut self, ring: &mut Ring, output: &Output, stream: usize) -> usize {
        let mut length = 0;
        ring.read_log(stream, || {
            length = output.read(stream, &mut self.bytes);
            self.end += length as u64;
            self.end
        });
        length
    }
}

#[derive(Debug)]
pub(super) struct OutputSplitter {
    output: Output,
    unassigned: [Unassigned; STREAMS],
}

impl OutputSplitter {
    pub(super) fn new(output: Output) -> Self {
        Self { output, unassigned: Default::default() }
    }

    /// Registers for output, and reads some of it if there is any.
    pub(super) fn poll(&mut self, ring: &mut Ring, context: &mut Context<'_>) {
        for (stream, unassigned) in self.unassigned.iter_mut().enumerate() {
            let mut read = || unassigned.read_chunk(ring, &self.output, stream);
            // The second poll registers for more, unless more is there already.
            if (0..2).all(|_| self.output.poll_read(stream, context, &mut read).is_ready()) {
                context.waker().wake_by_ref();
            }
        }
    }

    pub(super) fn read_so_far(&self) -> [u64; STREAMS] {
        self.unassigned.each_ref().map(|it| it.end)
    }

    /// Moves each stream's bytes up to `ends` into the log, or drops them if there is none.
    pub(super) fn assign(
        &mut self,
        ring: &mut Ring,
        ends: [u64; STREAMS],
        mut log: Option<&mut Log>,
    ) {
        for (stream, (unassigned, end)) in self.unassigned.iter_mut().zip(ends).enumerate() {
            while unassigned.end < end
                && unassigned.bytes.len() < 2 * MAX_PIPE_BYTES
                && unassigned.read_chunk(ring, &self.output, stream) > 0
            {}
            if unassigned.bytes.is_empty() {
                continue;
            }
            let later = usize::try_from(unassigned.end.saturating_sub(end)).unwrap_or(usize::MAX);
            let own = unassigned.bytes.len().saturating_sub(later);
            log.iter_mut().for_each(|log| log.push(stream, &unassigned.bytes[..own]));
            unassigned.bytes.drain(..own);
            if unassigned.bytes.is_empty() {
                unassigned.bytes = Vec::new();
            }
        }
    }
}
