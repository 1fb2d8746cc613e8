//! A random forest that `manx tiles train` has fitted, which sizes a function from its traits.

use manx_types::caches::CacheGeometry;
use serde::{Deserialize, Serialize};

use super::{FunctionTraits, Tile, sizing};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Forest {
    pub trees: Vec<Vec<Node>>,
}

/// The root is first, and a child comes after its parent.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Node {
    /// A feature, a threshold, and the nodes for values up to that and above it.
    Split(usize, f64, usize, usize),
    /// What [`targets`] would be.
    Leaf([f64; 2]),
}

pub fn features(traits: FunctionTraits) -> [f64; 3] {
    [traits.code_kib.into(), traits.data_kib.into(), traits.running_us]
}

/// The logarithm of each size in KiB, which carries over to caches of other shapes.
pub fn targets(tile: Tile, geometry: CacheGeometry) -> [f64; 2] {
    manx_types::caches::CacheLevel::BOTH.map(|level| {
        let shape = geometry[level as usize];
        let share = f64::from(tile.ways(level, shape.ways)) / f64::from(shape.ways);
        (share * f64::from(shape.kib)).log2()
    })
}

fn descend(tree: &[Node], features: [f64; 3]) -> Option<[f64; 2]> {
    let mut index = 0;
    loop {
        match *tree.get(index)? {
            Node::Leaf(targets) => return Some(targets),
            Node::Split(feature, threshold, low, high) => {
                let child = if *features.get(feature)? <= threshold { low } else { high };
                index = Some(child).filter(|&child| child > index)?;
            }
        }
    }
}

impl Forest {
    /// The tile whose sizes are nearest to the trees' mean. `None` if the forest is malformed.
    pub fn size(&self, traits: FunctionTraits, geometry: CacheGeometry) -> Option<Tile> {
        let leaves = self.trees.iter().map(|tree| descend(tree, features(traits)));
        let leaves = leaves.collect::<Option<Vec<_>>>().filter(|leaves| !leaves.is_empty())?;
        let nearest = |index: usize| {
            let mean = leaves.iter().map(|leaf| leaf[index]).sum::<f64>() / leaves.len() as f64;
            let error = |ways: &u32| (targets(Tile::of(&[*ways; 2]), geometry)[index] - mean).abs();
            sizing::steps(geometry[index].ways).min_by(|a, b| error(a).total_cmp(&error(b)))
        };
        Some(Tile::of(&[nearest(0)?, nearest(1)?]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use manx_types::caches::CacheShape;

    #[test]
    fn a_tree_that_loops_or_points_outside_itself_gives_no_size() {
        let geometry = [CacheShape { kib: 2048, ways: 16 }, CacheShape { kib: 32768, ways: 16 }];
        let size = |json| {
            let forest = Forest { trees: serde_json::from_str(json).unwrap() };
            forest.size(FunctionTraits { data_kib: 900, ..FunctionTraits::default() }, geometry)
        };
        assert_eq!(size("[[[1, 500, 1, 2], [7, 11], [10, 12]]]"), Some(Tile::of(&[8, 2])));
        assert_eq!(["[[[1, 0, 0, 0]]]", "[[[9, 0, 1, 1]]]", "[[]]", "[]"].map(size), [None; 4]);
    }
}
