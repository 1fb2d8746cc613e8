//! A transaction, as the layers that only pass it along see it. Storage implements it.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use uuid::Uuid;

/// Names one attempt at a transaction. A client may choose the id, which saves it a round trip.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct TransactionId(Uuid);

impl TransactionId {
    pub fn random() -> Self {
        Self(Uuid::new_v4())
    }

    pub fn parse(digits: &[u8]) -> Option<Self> {
        Uuid::try_parse_ascii(digits).ok().map(Self)
    }
}

/// One attempt at a transaction.
pub trait TransactionHandle: Debug + Send + Sync {
    fn id(&self) -> TransactionId;

    /// Makes the commit fail. The caller is told the first reason that was given.
    fn refuse(&self, reason: String);

    /// Lets storage get its own type back.
    fn into_any(self: Arc<Self>) -> Arc<dyn Any + Send + Sync>;
}
