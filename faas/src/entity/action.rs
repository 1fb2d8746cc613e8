//! An action as it is stored, and a revision of it as it is run.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::name::FullName;
use super::pairs::Pairs;

pub const MIB: usize = 1 << 20;
pub const MAX_CODE_BYTES: usize = 48 * MIB;
/// Also the limit of an action's parameters, of its annotations, and of a result.
pub const MAX_PAYLOAD_BYTES: usize = MIB;
/// Counts the actions of nested sequences too.
pub const MAX_SEQUENCE_ACTIONS: usize = 50;

pub const PYTHON_KIND: &str = "python:3";
pub const NODE_KIND: &str = "nodejs:20";
/// The number is the version of manx_action.h.
pub const NATIVE_KIND: &str = "native:1";
pub const SEQUENCE_KIND: &str = "sequence";

/// The annotation that selects a [`Sharing`].
pub const SHARING_ANNOTATION: &str = "share-import";

/// The annotation that selects an [`Isolation`].
pub const ISOLATION_ANNOTATION: &str = "isolation";
pub const PURE_ANNOTATION: &str = "pure-function";
pub const ELF_MAGIC: &[u8] = b"\x7fELF";

/// The SHA-256 of a piece of code, in hexadecimal: its address in the store.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct CodeDigest(String);

impl CodeDigest {
    pub fn of(code: &[u8]) -> Self {
        Self(hex::encode(Sha256::digest(code)))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Program {
    /// As the user named it, such as `python:3.11`.
    pub kind: String,
    pub code: CodeDigest,
    /// A zip or a library, and not source text.
    pub binary: bool,
    pub main: Option<String>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Runtime {
    Python,
    Node,
    Native,
}

impl Runtime {
    /// A zip must have one of these. Code that is not a zip becomes the first.
    pub fn entry_points(self) -> &'static [&'static str] {
        match self {
            Self::Python => &["__main__.py"],
            Self::Node => &["index.js", "index.mjs", "index.cjs", "package.json"],
            Self::Native => &["action.so"],
        }
    }

    pub fn default_main(self) -> &'static str {
        if self == Self::Native { "manx_main" } else { "main" }
    }
}

impl Program {
    pub fn runtime(&self) -> Runtime {
        match self.kind.split(':').next() {
            Some("nodejs") => Runtime::Node,
            Some("native") => Runtime::Native,
            _ => Runtime::Python,
        }
    }

    pub fn is_zip(&self, code: &[u8]) -> bool {
        self.binary && !(self.runtime() == Runtime::Native && code.starts_with(ELF_MAGIC))
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Exec {
    Program(Program),
    Sequence(Vec<FullName>),
}

impl Exec {
    pub fn kind(&self) -> &str {
        match self {
            Self::Program(program) => &program.kind,
            Self::Sequence(_) => SEQUENCE_KIND,
        }
    }
}

/// The field names are OpenWhisk's.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Limits {
    #[serde(rename = "timeout")]
    pub timeout_ms: u32,
    #[serde(rename = "memory")]
    pub memory_mib: u32,
    #[serde(rename = "logs")]
    pub logs_mib: u32,
    /// Stored for clients that set it. A handler always runs one call at a time.
    pub concurrency: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { timeout_ms: 60_000, memory_mib: 256, logs_mib: 10, concurrency: 1 }
    }
}

impl Limits {
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.into())
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_mib as usize * MIB
    }

    pub fn log_bytes(&self) -> usize {
        self.logs_mib as usize * MIB
    }
}

/// Whether an action's handlers are forked from one import of its code.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Sharing {
    /// Unless the import leaves something that cannot be shared, such as a connection.
    #[default]
    Auto,
    /// The action's libraries deal with forks themselves.
    Always,
    /// Every handler is a new interpreter.
    Never,
}

/// Whether a handler runs more than one call.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    #[default]
    Reuse,
    Fresh,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Action {
    pub namespace: String,
    pub name: String,
    pub version: String,
    pub publish: bool,
    pub exec: Exec,
    pub parameters: Pairs,
    pub annotations: Pairs,
    pub limits: Limits,
    pub updated_epoch_ms: u64,
}

impl Action {
    pub fn full_name(&self) -> FullName {
        FullName { namespace: self.namespace.clone(), name: self.name.clone() }
    }

    /// The environment variables that its `init` parameters define.
    pub fn init_variables(&self) -> BTreeMap<String, String> {
        let text = |raw: &str| serde_json::from_str(raw).unwrap_or_else(|_| raw.to_owned());
        let parameters = self.parameters.iter().filter(|pair| pair.init);
        parameters.map(|pair| (pair.key.clone(), text(pair.value.get()))).collect()
    }
}

/// Orders the writes to a store. No two writes share one, whatever their keys.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Revision(pub i64);

/// One revision of an action, with what every invocation needs worked out once.
#[derive(Debug)]
pub struct Deployed {
    pub action: Action,
    pub revision: Revision,
    pub sharing: Sharing,
    pub isolation: Isolation,
    /// Its results depend on its parameters alone, and it has no other effect.
    pub is_pure: bool,
    /// The annotations that all of its records have, as the items of a JSON array.
    pub record_annotations: String,
    /// Default parameters, as the members of a JSON object.
    defaults: String,
    /// Parameters that a caller may not set.
    final_keys: HashSet<String>,
    superseded: AtomicBool,
}

impl Deployed {
    pub fn new(action: Action, revision: Revision) -> Self {
        let passed = || action.parameters.iter().filter(|pair| !pair.init);
        let members =
            passed().map(|pair| format!("{}:{}", crate::json::quote(&pair.key), pair.value));
        let is_final = action.annotations.is_set("final");
        let fixed = passed().filter(|pair| is_final && pair.value.get() != "null");
        Self {
            revision,
            sharing: action.annotations.get(SHARING_ANNOTATION).unwrap_or_default(),
            isolation: action.annotations.get(ISOLATION_ANNOTATION).unwrap_or_default(),
            is_pure: action.annotations.is_true(PURE_ANNOTATION),
            record_annotations: super::activation::fixed_annotations(&action),
            defaults: members.collect::<Vec<_>>().join(","),
            final_keys: fixed.map(|pair| pair.key.clone()).collect(),
            superseded: AtomicBool::new(false),
            action,
        }
    }

    pub fn is_final(&self, key: &str) -> bool {
        !self.final_keys.is_empty() && self.final_keys.contains(key)
    }

    pub fn defaults_bytes(&self) -> usize {
        self.defaults.len()
    }

    /// Puts the defaults in front of an object's own members. Parsers keep the last of a repeated
    /// key, so the caller's values win without the payload being parsed.
    pub fn with_defaults(&self, payload: Bytes) -> Bytes {
        let Some(rest) = payload.strip_prefix(b"{").filter(|_| !self.defaults.is_empty()) else {
            return payload;
        };
        let separator: &[u8] = if rest.trim_ascii_start() == b"}" { b"" } else { b"," };
        [b"{", self.defaults.as_bytes(), separator, rest].concat().into()
    }

    /// The action has been updated or deleted since this revision.
    pub fn is_superseded(&self) -> bool {
        self.superseded.load(Ordering::Relaxed)
    }

    pub fn supersede(&self) {
        self.superseded.store(true, Ordering::Relaxed);
    }
}
