//! Finds the workloads under a cgroup, and their cores, without going through them all.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use manx_types::CoreSet;

/// Workloads' indexes, in the order of their groups. Those under any one group are thus adjacent.
pub(super) struct GroupIndex(Vec<(Vec<u8>, usize)>);

/// A group's key begins with those of the groups above it. Bytes compare far faster than paths.
fn key_of(group: &Path) -> Vec<u8> {
    match group.as_os_str().as_bytes() {
        bytes @ ([] | [.., b'/']) => bytes.into(),
        bytes => [bytes, b"/"].concat(),
    }
}

impl GroupIndex {
    pub fn new(entries: impl Iterator<Item = (impl AsRef<Path>, usize)>) -> Self {
        let mut entries = Vec::from_iter(entries.map(|(group, at)| (key_of(group.as_ref()), at)));
        entries.sort();
        Self(entries)
    }

    /// The positions of the entries at or below `group`.
    pub fn under(&self, group: &Path) -> Range<usize> {
        let wanted = key_of(group);
        let start = self.0.partition_point(|(key, _)| *key < wanted);
        start..start + self.0[start..].partition_point(|(key, _)| key.starts_with(&wanted))
    }

    /// The positions of the entries that are under `group`'s parent but not under `group`. The
    /// kernel shares a core between those and `group` as siblings. Everything is beside the empty
    /// path.
    pub fn beside(&self, group: &Path) -> [Range<usize>; 2] {
        let Some(parent) = group.parent() else { return [0..self.0.len(), 0..0] };
        let (inner, outer) = (self.under(group), self.under(parent));
        [outer.start..inner.start, inner.end..outer.end]
    }

    pub fn workloads(&self, positions: Range<usize>) -> impl Iterator<Item = usize> {
        self.0[positions].iter().map(|(_, index)| *index)
    }
}

/// Gives the union of any range of a list of sets in one step. It is a sparse table: row `k` has the
/// union of the 2^`k` sets from each position.
pub(super) struct Unions(Vec<Vec<CoreSet>>);

impl Unions {
    pub fn new(sets: Vec<CoreSet>) -> Self {
        let mut rows = vec![sets];
        while rows[0].len() >> rows.len() > 0 {
            let (row, half) = (&rows[rows.len() - 1], 1 << (rows.len() - 1));
            rows.push(row.iter().zip(&row[half..]).map(|(&one, &other)| one | other).collect());
        }
        Self(rows)
    }

    pub fn of(&self, range: &Range<usize>) -> CoreSet {
        let Some(level) = range.len().checked_ilog2() else { return CoreSet::default() };
        let row = &self.0[level as usize];
        row[range.start] | row[range.end - (1 << level)]
    }
}

#[cfg(test)]
mod tests {
    use manx_types::CoreId;

    use super::*;

    #[test]
    fn a_group_holds_what_is_below_it_and_not_what_only_begins_with_its_name() {
        let paths = ["a/b-2", "a/b/c", "z", "a/b", "a.b", "a/a"];
        let index = GroupIndex::new(paths.into_iter().zip(0..));
        let named = |positions| Vec::from_iter(index.workloads(positions).map(|at| paths[at]));
        assert_eq!(named(index.under(Path::new("a/b"))), ["a/b", "a/b/c"]);
        assert_eq!(index.beside(Path::new("a/b")).map(named).concat(), ["a/a", "a/b-2"]);
        assert_eq!(index.under(Path::new("a/b/")), index.under(Path::new("a/b")));
        assert!(index.under(Path::new("a/c")).is_empty());
        assert_eq!(index.beside(Path::new("")).map(named).concat().len(), paths.len());
    }

    #[test]
    fn every_range_has_its_union() {
        for count in 0..20 {
            let unions = Unions::new((0..count).map(|it| CoreSet::of(CoreId(it))).collect());
            for range in (0..=count).flat_map(|end| (0..=end).map(move |start| start..end)) {
                assert_eq!(unions.of(&range), range.map(CoreId).collect());
            }
        }
    }
}
