//! Runs each call at the lowest frequency that meets its deadline.
//!
//! A function's [`history`] gives a forecast. [`split`] turns a workflow's target into deadlines.
//! The [`Pacer`] then decides where and when each call runs, and at which of the [`frequencies`].
//! Inside, times are seconds, and work is seconds at the top frequency.

mod filter;
pub mod frequencies;
pub mod history;
mod job;
mod load;
mod pacer;
mod planning;
mod pools;
pub mod split;
#[cfg(test)]
mod tests;

pub use self::job::{JobId, Pace};
pub use self::pacer::{Boosts, Pacer, Step};
