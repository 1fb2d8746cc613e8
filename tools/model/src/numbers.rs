//! Time, randomness, and the conversions between them.

use std::time::Duration;

use rand::Rng;
use rand_distr::{Distribution, Gamma, StandardNormal};

pub(crate) type Random = rand_pcg::Pcg64Mcg;

/// A time or a span. It holds 213 days.
pub(crate) type Picos = u64;

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "saturation is meant")]
pub(crate) fn whole(value: f64) -> u64 {
    (value + 0.5) as u64
}

/// Saturates.
pub(crate) fn small(value: impl TryInto<u32>) -> u32 {
    value.try_into().unwrap_or(u32::MAX)
}

pub(crate) fn from_ns(nanoseconds: f64) -> Picos {
    whole(nanoseconds * 1e3)
}

pub(crate) fn from_us(microseconds: f64) -> Picos {
    whole(microseconds * 1e6)
}

pub(crate) fn to_us(span: Picos) -> f64 {
    span as f64 / 1e6
}

pub(crate) fn to_duration(span: Picos) -> Duration {
    Duration::from_nanos(span / 1000)
}

pub(crate) fn from_duration(span: Duration) -> Picos {
    from_us(span.as_secs_f64() * 1e6)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    pub(crate) ghz: f64,
}

impl Clock {
    pub(crate) fn span(self, cycles: f64) -> Picos {
        from_ns(cycles / self.ghz)
    }

    pub(crate) fn cycles(self, span: Picos) -> f64 {
        span as f64 * self.ghz / 1e3
    }
}

/// A factor with a mean of 1. `spread` is its standard deviation, so 1 makes it exponential.
pub(crate) fn varied(spread: f64, random: &mut Random) -> f64 {
    let variance = spread * spread;
    if variance < 1e-9 {
        return 1.0;
    }
    Gamma::new(1.0 / variance, variance).map_or(1.0, |gamma| gamma.sample(random))
}

/// A log-normal factor with a median of 1.
pub(crate) fn skewed(sigma: f64, random: &mut Random) -> f64 {
    (sigma * random.sample::<f64, _>(StandardNormal)).exp()
}

/// Scatters the bits of a small number.
pub(crate) fn scramble(value: u64) -> u32 {
    let mixed = value.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32
}
