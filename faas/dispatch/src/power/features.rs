//! Describes any payload by a few numbers, so that nobody has to say which parameters matter.
//!
//! They are logarithms, which makes a time that is a power of a size or a count a straight line.

use faas_types::json;
use manx_policy::pacing::history::{FEATURES, Features};

/// The features are the payload's size, then this many buckets of amounts, and then of choices.
const AMOUNTS: usize = 7;
const CHOICES: usize = FEATURES - 1 - AMOUNTS;
/// A longer string is data, and not the name of a choice.
const MAX_CHOICE_BYTES: usize = 18;
/// A larger payload is known by its size alone, since parsing it would hold up other calls.
const MAX_PARSED_BYTES: usize = 32 << 10;

/// FNV-1a, because stored histories need the same buckets in every release.
fn bucket(parts: &[&str], buckets: usize) -> usize {
    let bytes = parts.iter().flat_map(|part| part.bytes());
    let hash = bytes
        .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    (hash ^ hash >> 16) as usize % buckets
}

pub fn of(payload: &[u8]) -> Features {
    let mut features = [0.0; FEATURES];
    features[0] = (payload.len() as f64).ln_1p();
    let members = Some(payload).filter(|it| it.len() <= MAX_PARSED_BYTES).and_then(json::members);
    for (key, value) in members.iter().flatten() {
        let text = value.get();
        // Query strings bring their numbers in quotes.
        let number = text.trim_matches('"').parse::<f64>().ok().filter(|it| it.is_finite());
        let is_choice = text.len() <= MAX_CHOICE_BYTES && !text.starts_with(['[', '{']);
        match number {
            None if is_choice => features[1 + AMOUNTS + bucket(&[key, text], CHOICES)] += 1.0,
            _ => {
                features[1 + bucket(&[key], AMOUNTS)] +=
                    number.unwrap_or(text.len() as f64).abs().ln_1p()
            }
        }
    }
    features
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parameter_moves_one_feature_by_its_logarithm() {
        let [small, large] =
            [r#"{"n":"9","mode":"a"}"#, r#"{"mode":"a","n": 99}"#].map(|it| of(it.as_bytes()));
        let moves =
            Vec::from_iter(small.iter().zip(large).map(|(a, b)| b - a).filter(|it| *it != 0.0));
        assert!(matches!(moves[..], [only] if (only - 10_f64.ln()).abs() < 1e-9), "{moves:?}");
        for odd in ["[1]", r#"{"n":1e999,"m":"NaN"}"#] {
            assert!(of(odd.as_bytes()).iter().all(|it| it.is_finite()));
        }
    }
}
