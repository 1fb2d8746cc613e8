//! A count that every shard changes, and that they seldom have to share a cache line for.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Debug, Default)]
#[repr(align(128))]
struct Padded(AtomicUsize);

/// Each shard has a part. The whole blocks in those parts are also counted together, which bounds
/// the total. Only near a limit are the parts added up.
#[derive(Clone, Debug)]
pub(super) struct ShardedCounter {
    parts: Arc<[Padded]>,
    blocks: Arc<Padded>,
    block_size: usize,
}

impl ShardedCounter {
    pub(super) fn new(parts: usize, block_size: usize) -> Self {
        let parts = std::iter::repeat_with(Padded::default).take(parts).collect();
        Self { parts, blocks: Arc::default(), block_size }
    }

    pub(super) fn add(&self, part: usize, amount: usize) {
        let before = self.parts[part].0.fetch_add(amount, SeqCst);
        if let blocks @ 1.. = (before + amount) / self.block_size - before / self.block_size {
            self.blocks.0.fetch_add(blocks, SeqCst);
        }
    }

    /// The amount must have been added to the same part.
    pub(super) fn subtract(&self, part: usize, amount: usize) {
        let before = self.parts[part].0.fetch_sub(amount, SeqCst);
        if let blocks @ 1.. = before / self.block_size - (before - amount) / self.block_size {
            self.blocks.0.fetch_sub(blocks, SeqCst);
        }
    }

    pub(super) fn total(&self) -> usize {
        self.parts.iter().map(|part| part.0.load(SeqCst)).sum()
    }

    pub(super) fn exceeds(&self, limit: usize) -> bool {
        let blocks = self.blocks.0.load(SeqCst).saturating_add(self.parts.len());
        blocks.saturating_mul(self.block_size) > limit && self.total() > limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_exact_however_the_count_is_spread() {
        let (counter, mut random) = (ShardedCounter::new(3, 8), fastrand::Rng::with_seed(1));
        let mut added = Vec::new();
        for _ in 0..1000 {
            if random.bool() || added.is_empty() {
                added.push((random.usize(..3), random.usize(..20)));
                added.last().inspect(|&&(part, amount)| counter.add(part, amount));
            } else {
                let (part, amount) = added.swap_remove(random.usize(..added.len()));
                counter.subtract(part, amount);
            }
            let total: usize = added.iter().map(|&(_, amount)| amount).sum();
            assert!(!counter.exceeds(total) && (total == 0 || counter.exceeds(total - 1)));
        }
    }
}
