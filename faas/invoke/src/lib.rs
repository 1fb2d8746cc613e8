//! An invocation from admission to its record. [`Invoker`] is the way in, and [`Parts`] has the
//! node's services that it needs. Each module below uses only those to its right.
//!
//! ```text
//! alarms → firing → invoker → executor ─┬─ speculator ─┬─ functions → dispatch
//!                                       ├─ relay ──────╯
//!                                       ├─ commits
//!                                       ╰─ targets → prewarming
//! ```

mod admission;
pub mod alarms;
mod commits;
mod counter;
mod evaluator_code;
mod executor;
pub mod exposure;
pub mod firing;
mod functions;
pub mod history;
mod invoker;
mod journal;
mod memo;
pub mod metrics;
mod outline;
mod parts;
mod pool_warmer;
mod prewarming;
mod relay;
mod request;
mod speculator;
mod targets;
pub mod trials;

pub use self::admission::Refusal;
pub use self::evaluator_code::WithEvaluator;
pub use self::invoker::{Answer, InvokeError, Invoker};
pub use self::parts::Parts;
pub use self::request::{PayloadError, Request};
