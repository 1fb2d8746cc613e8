//! A set of logical CPUs, written as the kernel writes it: `0-3,8`.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub, SubAssign};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Enough for sixteen sockets of 60 cores with SMT. The agent keeps several sets for each thread,
/// so the 8,192 that Linux allows would cost every machine tens of megabytes.
pub const MAX_CORES: usize = 2048;
const WORDS: usize = MAX_CORES / 64;

/// A logical CPU, numbered as the kernel does.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct CoreId(pub usize);

impl fmt::Display for CoreId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[derive(Clone, Copy, Default, Eq, Hash, PartialEq)]
pub struct CoreSet([u64; WORDS]);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a list of cores such as \"0-3,8\", each below {MAX_CORES}")]
pub struct CoreListError(String);

impl CoreSet {
    pub const ALL: Self = Self([u64::MAX; WORDS]);

    pub fn of(core: CoreId) -> Self {
        [core].into_iter().collect()
    }

    /// Reads a list of the kernel's, and leaves out the cores that a set cannot hold. Such a list
    /// may run up to the last core that could ever be plugged in.
    pub fn parse_clipped(text: &str) -> Result<Self, CoreListError> {
        Self::parse_below(text, usize::MAX)
    }

    /// Ranges may be separated by spaces too, as systemd writes them.
    fn parse_below(text: &str, limit: usize) -> Result<Self, CoreListError> {
        let number = |text: &str| text.parse().ok().filter(|&core: &usize| core < limit);
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (number(first)?, number(last)?);
            (first <= last).then(|| (first..=last.min(MAX_CORES)).map(CoreId).collect::<Self>())
        };
        let parts = text.split([',', ' ', '\t', '\n']).filter(|part| !part.is_empty());
        parts.map(range).collect::<Option<Self>>().ok_or_else(|| CoreListError(text.to_owned()))
    }

    pub fn contains(&self, core: CoreId) -> bool {
        self.0.get(core.0 / 64).is_some_and(|word| word & (1 << (core.0 % 64)) != 0)
    }

    pub fn insert(&mut self, core: CoreId) {
        self.0[core.0 / 64] |= 1 << (core.0 % 64);
    }

    pub fn remove(&mut self, core: CoreId) {
        self.0[core.0 / 64] &= !(1 << (core.0 % 64));
    }

    /// The lowest core that both sets have.
    pub fn first_shared(&self, other: &Self) -> Option<CoreId> {
        let shared = self.0.iter().zip(&other.0).map(|(own, other)| own & other);
        let (index, word) = shared.enumerate().find(|&(_, word)| word != 0)?;
        Some(CoreId(index * 64 + word.trailing_zeros() as usize))
    }

    /// Its lowest core from `start` on.
    pub fn first_from(&self, start: CoreId) -> Option<CoreId> {
        let first = self.0.get(start.0 / 64)? & u64::MAX << (start.0 % 64);
        let words = [first].into_iter().chain(self.0[start.0 / 64 + 1..].iter().copied());
        let (index, word) = words.enumerate().find(|&(_, word)| word != 0)?;
        Some(CoreId((start.0 / 64 + index) * 64 + word.trailing_zeros() as usize))
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = CoreId> {
        let spans = self.0.into_iter().enumerate().map(|(index, word)| {
            let (below, above) = (word.trailing_zeros() as usize, word.leading_zeros() as usize);
            index * 64 + below..(index + 1) * 64 - above
        });
        let candidates = spans.flatten().map(CoreId);
        candidates.filter(move |&core| self.contains(core))
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn covers(self, other: Self) -> bool {
        self.0.iter().zip(&other.0).all(|(own, other)| other & !own == 0)
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0.iter().zip(&other.0).any(|(own, other)| own & other != 0)
    }

    /// This set, unless it is empty.
    pub fn or(self, fallback: Self) -> Self {
        if self.is_empty() { fallback } else { self }
    }

    /// The mask that `sched_setaffinity` takes and `sched_getaffinity` fills.
    pub fn words_mut(&mut self) -> &mut [u64; WORDS] {
        &mut self.0
    }

    /// Where each run of cores begins, and where it has ended. This goes a word at a time, since a
    /// journal may hold [`Self::ALL`] for each of thousands of threads.
    fn edges(&self) -> impl Iterator<Item = usize> {
        (0..WORDS).flat_map(|index| {
            let carried = index.checked_sub(1).map_or(0, |below| self.0[below] >> 63);
            let mut changes = self.0[index] ^ (self.0[index] << 1 | carried);
            std::iter::from_fn(move || {
                let bit = (changes != 0).then_some(changes.trailing_zeros() as usize)?;
                changes &= changes - 1;
                Some(index * 64 + bit)
            })
        })
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self(std::array::from_fn(|word| operation(self.0[word], other.0[word])))
    }
}

impl BitAnd for CoreSet {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        self.combine(other, |left, right| left & right)
    }
}

impl BitOr for CoreSet {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        self.combine(other, |left, right| left | right)
    }
}

impl Sub for CoreSet {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.combine(other, |left, right| left & !right)
    }
}

impl BitOrAssign for CoreSet {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

impl SubAssign for CoreSet {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl FromIterator<CoreId> for CoreSet {
    fn from_iter<I: IntoIterator<Item = CoreId>>(cores: I) -> Self {
        let mut set = Self::default();
        for core in cores.into_iter().filter(|core| core.0 < MAX_CORES) {
            set.0[core.0 / 64] |= 1 << (core.0 % 64);
        }
        set
    }
}

/// Collects the union of the sets.
impl FromIterator<CoreSet> for CoreSet {
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        sets.into_iter().fold(Self::default(), BitOr::bitor)
    }
}

impl FromStr for CoreSet {
    type Err = CoreListError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse_below(text, MAX_CORES)
    }
}

impl fmt::Display for CoreSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut edges = self.edges();
        let ranges = std::iter::from_fn(|| {
            let first = edges.next()?;
            let last = edges.next().unwrap_or(MAX_CORES) - 1;
            Some(if first == last { first.to_string() } else { format!("{first}-{last}") })
        });
        formatter.pad(&ranges.collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for CoreSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{{{self}}}")
    }
}

impl Serialize for CoreSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// People also write one core as a number, and several as an array.
impl<'de> Deserialize<'de> for CoreSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ListVisitor)
    }
}

struct ListVisitor;

impl<'de> de::Visitor<'de> for ListVisitor {
    type Value = CoreSet;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of cores such as \"0-3,8\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<CoreSet, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, core: i64) -> Result<CoreSet, E> {
        self.visit_str(&core.to_string())
    }

    fn visit_u64<E: de::Error>(self, core: u64) -> Result<CoreSet, E> {
        self.visit_str(&core.to_string())
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<CoreSet, A::Error> {
        std::iter::from_fn(|| items.next_element::<CoreSet>().transpose()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_loosely_and_written_as_the_kernel_does() {
        let set: CoreSet = "8 0-2, 3,63-64,1023\n".parse().unwrap();
        assert_eq!((set.to_string().as_str(), set.len()), ("0-3,8,63-64,1023", 8));
        assert!("".parse::<CoreSet>().unwrap().is_empty());
        for bad in ["3-1", "2048", "-1", "1-", "a", "0-99999999999999999999"] {
            assert!(bad.parse::<CoreSet>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_kernels_list_may_go_beyond_what_a_set_holds() {
        let clipped = |text| CoreSet::parse_clipped(text).ok().map(|set| set.to_string());
        assert_eq!(clipped("2,2040-8191,9000").unwrap(), "2,2040-2047");
        assert_eq!(clipped("(null)"), None);
    }

    #[test]
    fn fuzzed_lists_that_pass_read_back_the_same() {
        manx_mutate::text(&["8 0-2, 3,63-64,1023\n"], |text| {
            let set = text.parse::<CoreSet>().ok();
            assert!(set.is_none_or(|set| set.to_string().parse().ok() == Some(set)));
            set.is_some()
        });
    }
}
