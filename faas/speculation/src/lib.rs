//! The state of speculative stages and transactions, which several threads must see.
//!
//! A stage is one call of a function in a workflow. It may start before the stages ahead of it
//! have finished. Until its turn comes, storage buffers its writes and the dispatcher's effect
//! filter stops its other side effects. If it turns out to have run on wrong data it is squashed:
//! its writes are discarded and its handler is killed.

mod connections;
mod current_stage;
mod fate;
mod transaction;
mod turn;

pub use self::connections::StorageConnections;
pub use self::current_stage::CurrentStage;
pub use self::fate::Fate;
pub use self::transaction::{TransactionHandle, TransactionId};
pub use self::turn::{Order, Phase, ReadConflict, Turn, Wait, WriteBuffer};
