//! Consistent hashing, so that a node that joins or leaves moves only its own share.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// With this many, nodes' shares differ by about an eighth.
const POINTS_PER_NODE: u64 = 64;

/// Every node must get the same value, whatever its release, so this never changes.
pub fn hash(seed: u64, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, seed)
}

/// Nodes are numbered in the order that they were given.
#[derive(Clone, Debug, Default)]
pub struct Ring {
    points: Vec<(u64, usize)>,
    nodes: usize,
}

impl Ring {
    pub fn new<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> Self {
        let nodes = names.len();
        let points_of = |(node, name): (usize, &'a str)| {
            (0..POINTS_PER_NODE).map(move |seed| (hash(seed, name.as_bytes()), node))
        };
        let mut points: Vec<_> = names.enumerate().flat_map(points_of).collect();
        points.sort_unstable();
        Self { points, nodes }
    }

    fn clockwise(&self, position: u64) -> impl Iterator<Item = usize> {
        let (before, after) =
            self.points.split_at(self.points.partition_point(|it| it.0 < position));
        after.iter().chain(before).map(|&(_, node)| node)
    }

    pub fn owner(&self, position: u64) -> Option<usize> {
        self.clockwise(position).next()
    }

    /// Every node once, starting with the owner.
    pub fn walk(&self, position: u64) -> impl Iterator<Item = usize> {
        let mut seen = vec![false; self.nodes];
        let is_new = move |&node: &usize| !std::mem::replace(&mut seen[node], true);
        self.clockwise(position).filter(is_new).take(self.nodes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_node_takes_about_its_share_and_nothing_else_moves() {
        let names = ["a", "b", "c", "d"];
        let [before, after] = [3, 4].map(|count| Ring::new(names[..count].iter().copied()));
        let positions = (0..10_000_u32).map(|key| hash(0, &key.to_le_bytes()));
        let moved: Vec<_> = positions.filter(|&it| before.owner(it) != after.owner(it)).collect();
        assert!((1800..3200).contains(&moved.len()), "{}", moved.len());
        assert!(moved.iter().all(|&it| after.owner(it) == Some(3)));
    }
}
