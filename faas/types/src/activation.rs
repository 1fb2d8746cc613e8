//! The record of one invocation.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::source::Source;
use crate::{clock, json};

/// 32 hexadecimal digits: the serial number, then the node, then a random part.
///
/// Serial numbers rise with time, which keeps records in order and their indexes cheap to extend.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct ActivationId {
    pub serial: i64,
    pub node: u32,
    pub salt: u32,
}

impl ActivationId {
    pub fn to_hex(self) -> [u8; 32] {
        let mut bytes = [0; 16];
        bytes[..8].copy_from_slice(&self.serial.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.node.to_be_bytes());
        bytes[12..].copy_from_slice(&self.salt.to_be_bytes());
        let mut digits = [0; 32];
        hex::encode_to_slice(bytes, &mut digits).expect("two digits a byte");
        digits
    }
}

impl fmt::Display for ActivationId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(std::str::from_utf8(&self.to_hex()).expect("digits are ASCII"))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("The activation id is not valid: it must be 32 hexadecimal digits.")]
pub struct BadActivationId;

impl FromStr for ActivationId {
    type Err = BadActivationId;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; 16];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| BadActivationId)?;
        let word = |at: usize| u32::from_be_bytes(bytes[at..at + 4].try_into().expect("4 bytes"));
        let serial = i64::from_be_bytes(bytes[..8].try_into().expect("8 bytes"));
        Ok(Self { serial, node: word(8), salt: word(12) })
    }
}

/// The hash of a node's name that goes into its activation ids.
pub fn node_number(name: &str) -> u32 {
    let digest = <sha2::Sha256 as sha2::Digest>::digest(name);
    u32::from_be_bytes(digest[..4].try_into().expect("4 bytes"))
}

#[derive(Debug)]
pub struct IdSource {
    node: u32,
    last_serial: AtomicI64,
}

impl IdSource {
    /// `last_serial` is the highest in the store, so that a clock set back repeats none.
    pub fn new(node_name: &str, last_serial: i64) -> Self {
        let node = node_number(node_name);
        let now_us = i64::try_from(clock::epoch().as_micros()).unwrap_or_default();
        Self { node, last_serial: AtomicI64::new(last_serial.max(now_us)) }
    }

    pub fn next(&self) -> ActivationId {
        let serial = self.last_serial.fetch_add(1, Ordering::Relaxed) + 1;
        ActivationId { serial, node: self.node, salt: fastrand::u32(..) }
    }
}

/// The discriminants are OpenWhisk's `statusCode`.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum Status {
    Success = 0,
    /// The function raised, or returned an `error`.
    ApplicationError = 1,
    /// It did not load, ran past a limit, died, or returned something that is not a result.
    DeveloperError = 2,
    /// The node could not run it to its end.
    InternalError = 3,
}

impl Status {
    pub const ALL: [Self; 4] =
        [Self::Success, Self::ApplicationError, Self::DeveloperError, Self::InternalError];

    pub fn text(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::ApplicationError => "application error",
            Self::DeveloperError => "action developer error",
            Self::InternalError => "whisk internal error",
        }
    }
}

/// Where an invocation's time went.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Times {
    /// Ready without a core: before its start, and while held for older calls.
    pub queued: Duration,
    pub running: Duration,
    pub blocked: Duration,
}

/// How an invocation ended.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Outcome {
    pub status: Status,
    /// A JSON object or array.
    pub result: Bytes,
    pub logs: Vec<String>,
    pub start_epoch_ms: u64,
    pub duration: Duration,
    pub times: Times,
    /// Set on the call that waited for the action's import.
    pub init: Option<Duration>,
    pub timed_out: bool,
    /// The action did not run, because it is pure and this result was known.
    pub is_memoised: bool,
    /// An estimate of the energy used, if the agent has supplied a power model.
    pub joules: Option<f64>,
    /// Set if the action has a target.
    pub met_target: Option<bool>,
}

impl Outcome {
    /// An outcome that took no time, for the caller to complete.
    pub fn new(status: Status, result: Bytes) -> Self {
        Self::at(clock::epoch_ms(), status, result)
    }

    /// The same, for a caller that has read the clock.
    pub fn at(start_epoch_ms: u64, status: Status, result: Bytes) -> Self {
        Self {
            status,
            result,
            logs: Vec::new(),
            start_epoch_ms,
            duration: Duration::ZERO,
            times: Times::default(),
            init: None,
            timed_out: false,
            is_memoised: false,
            joules: None,
            met_target: None,
        }
    }

    pub fn error(status: Status, message: &str) -> Self {
        Self::new(status, json::error_object(message))
    }
}

/// What metrics count of an outcome.
#[derive(Clone, Copy, Debug)]
pub struct Measures {
    pub status: Status,
    pub times: Times,
    pub init: Option<Duration>,
    pub is_memoised: bool,
    pub joules: Option<f64>,
    pub met_target: Option<bool>,
}

impl Measures {
    pub fn of(
        &Outcome { status, times, init, is_memoised, joules, met_target, .. }: &Outcome,
    ) -> Self {
        Self { status, times, init, is_memoised, joules, met_target }
    }

    /// From admission to the result.
    pub fn latency(&self) -> Duration {
        self.times.queued + self.times.running + self.times.blocked + self.init.unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub struct Activation {
    pub id: ActivationId,
    pub of: Arc<Source>,
    /// The sequence or conductor that this is a step of.
    pub cause: Option<ActivationId>,
    pub outcome: Outcome,
}

impl Activation {
    /// `logs` is this activation's log as a JSON array.
    pub fn record<'a>(&'a self, logs: &'a str) -> Record<'a> {
        let Source { namespace, name, version, annotations, .. } = &*self.of;
        Record {
            id: self.id,
            namespace,
            name,
            version,
            annotations,
            cause: self.cause,
            status: self.outcome.status,
            start_epoch_ms: self.outcome.start_epoch_ms,
            duration_ms: clock::millis(self.outcome.duration),
            wait_ms: clock::millis(self.outcome.times.queued),
            init_ms: self.outcome.init.map(clock::millis),
            timed_out: self.outcome.timed_out,
            result: &self.outcome.result,
            logs,
        }
    }
}

/// An activation as it is stored and shown. `annotations`, `result` and `logs` are JSON text.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub id: ActivationId,
    pub namespace: &'a str,
    pub name: &'a str,
    pub version: &'a str,
    pub annotations: &'a str,
    pub cause: Option<ActivationId>,
    pub status: Status,
    pub start_epoch_ms: u64,
    pub duration_ms: u64,
    pub wait_ms: u64,
    pub init_ms: Option<u64>,
    pub timed_out: bool,
    pub result: &'a [u8],
    pub logs: &'a str,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_names_its_node_and_survives_being_written() {
        let (here, there) = (IdSource::new("here", 0), IdSource::new("there", 0));
        let id = here.next();
        assert_eq!(id.to_string().parse::<ActivationId>().unwrap(), id);
        assert_eq!(id.node, here.next().node);
        assert_ne!(id.node, there.next().node);
    }

    #[test]
    fn serials_pass_the_stored_ones_even_if_the_clock_went_back() {
        let future = i64::MAX / 2;
        assert!(IdSource::new("node", future).next().serial > future);
    }
}
