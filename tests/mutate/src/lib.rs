//! Feeds a parser mutations of good inputs. They are the same in every run, and need no nightly
//! compiler, so they are part of `cargo test`, with its checks for overflow.

use std::ops::Range;

use fastrand::Rng;

const DEFAULT_CASES: usize = 256;
const MUTANTS_PER_CASE: usize = 10;
const NUMBERS: &str = "0 1 -1 00 255 256 65536 2147483648 4294967295 9223372036854775807 \
    -9223372036854775808 18446744073709551615 99999999999999999999999 1e308 1e-320 0.5 nan inf";
const MARKS: &str = " \t\r\n\0\"'\\/,;:=-*#%@?&.()[]{}é\u{130}–\u{feff}\u{1f408}";

/// A run of letters or digits that is near a random place.
fn run_in(bytes: &[u8], rng: &mut Rng, belongs: fn(&u8) -> bool) -> Range<usize> {
    let from = rng.usize(..=bytes.len());
    let inside = bytes[from..].iter().position(belongs).map_or(from, |it| from + it);
    let before = bytes[..inside].iter().rev().take_while(|it| belongs(it)).count();
    inside - before..inside + bytes[inside..].iter().take_while(|it| belongs(it)).count()
}

fn span_in(bytes: &[u8], rng: &mut Rng) -> Range<usize> {
    let (start, longest) = (rng.usize(..=bytes.len()), 1 << rng.u8(..7));
    start..bytes.len().min(start + rng.usize(..=longest))
}

fn mutate(bytes: &mut Vec<u8>, other: &[u8], rng: &mut Rng) {
    let span = span_in(bytes, rng);
    let here = span.start..span.start;
    let (place, new) = match rng.u8(..10) {
        0 => (span, Vec::new()),
        1 => (span.start..bytes.len(), Vec::new()),
        2 => (span.start..span.end.min(span.start + 1), vec![rng.u8(..)]),
        3 => (here, bytes[span].repeat(1 << rng.u8(..9))),
        4 => (span, other[span_in(other, rng)].to_vec()),
        5 => {
            let mark = rng.choice(Vec::from_iter(MARKS.chars()));
            (here, mark.map(String::from).unwrap_or_default().into_bytes())
        }
        6 | 7 => {
            let number = rng.choice(Vec::from_iter(NUMBERS.split(' ')));
            (run_in(bytes, rng, u8::is_ascii_digit), number.unwrap_or_default().into())
        }
        _ => {
            let word = &other[run_in(other, rng, u8::is_ascii_alphanumeric)];
            (run_in(bytes, rng, u8::is_ascii_alphanumeric), word.to_vec())
        }
    };
    bytes.splice(place, new);
}

/// Shows the input that a test panicked on.
struct Witness<'a>(&'a [u8]);

impl Drop for Witness<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the input was b\"{}\"", self.0.escape_ascii());
        }
    }
}

/// `accepts` must accept every seed and some mutant, so that the mutants are known to reach deep.
pub fn bytes(seeds: &[impl AsRef<[u8]>], mut accepts: impl FnMut(&[u8]) -> bool) {
    let mut attempt = |input: &[u8]| {
        let witness = Witness(input);
        accepts(witness.0)
    };
    for seed in seeds.iter().map(AsRef::as_ref) {
        assert!(attempt(seed), "a seed was refused: {}", seed.escape_ascii());
    }
    let cases = std::env::var("PROPTEST_CASES").ok().and_then(|it| it.parse().ok());
    let (mut rng, mut accepted) = (Rng::with_seed(1), 0);
    for _ in 0..cases.unwrap_or(DEFAULT_CASES) * MUTANTS_PER_CASE {
        let [seed, other] = [(); 2].map(|()| seeds[rng.usize(..seeds.len())].as_ref());
        let mut mutant = seed.to_vec();
        for _ in 0..rng.choice([1, 1, 2, 4]).unwrap_or(1) {
            mutate(&mut mutant, other, &mut rng);
        }
        accepted += usize::from(attempt(&mutant) && mutant != seed);
    }
    assert!(accepted > 0, "every mutant was refused");
}

pub fn text(seeds: &[&str], mut accepts: impl FnMut(&str) -> bool) {
    bytes(seeds, |input| accepts(&String::from_utf8_lossy(input)));
}

#[cfg(test)]
mod tests {
    #[test]
    #[should_panic(expected = "too large")]
    fn a_number_that_overflows_is_found() {
        super::text(&["wait 15 s"], |text| {
            let seconds = text.split(' ').nth(1).and_then(|it| it.parse::<u32>().ok());
            seconds.map(|it| it.checked_mul(1000).expect("too large")).is_some()
        });
    }
}
