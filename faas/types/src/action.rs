//! An action as it is stored.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::annotation_keys::TARGET_ANNOTATION;
use super::name::FullName;
use super::pairs::Pairs;

pub const MIB: usize = 1 << 20;
pub const MIN_MEMORY_MIB: u32 = 128;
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

const MAX_TARGET_MS: f64 = 86_400_000.0;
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
    pub fn of_kind(kind: &str) -> Self {
        match kind.split(':').next() {
            Some("nodejs") => Self::Node,
            Some("native") => Self::Native,
            _ => Self::Python,
        }
    }

    /// A zip must have one of these files. Code that is not a zip is written to the first.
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
        Runtime::of_kind(&self.kind)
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
    /// Share the import, unless it leaves something that a fork cannot use, such as a connection.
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
    /// `package/action` for one in a package.
    pub name: String,
    pub version: String,
    pub publish: bool,
    pub exec: Exec,
    pub parameters: Pairs,
    pub annotations: Pairs,
    pub limits: Limits,
    pub updated_epoch_ms: u64,
}

pub(super) fn target_of(annotations: &Pairs) -> Option<Duration> {
    let ms: f64 = annotations.number(TARGET_ANNOTATION)?;
    (ms > 0.0 && ms <= MAX_TARGET_MS).then(|| Duration::from_secs_f64(ms / 1e3))
}

impl Action {
    pub fn target(&self) -> Option<Duration> {
        target_of(&self.annotations)
    }

    pub fn full_name(&self) -> FullName {
        FullName::new(&self.namespace, &self.name)
    }

    /// `None` for a sequence.
    pub fn code(&self) -> Option<&CodeDigest> {
        if let Exec::Program(program) = &self.exec { Some(&program.code) } else { None }
    }

    pub fn package(&self) -> Option<&str> {
        self.name.split_once('/').map(|(package, _)| package)
    }
}

/// Orders the writes to a store. No two writes share one, whatever their keys.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Revision(pub i64);
