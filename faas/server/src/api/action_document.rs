//! An action as the API writes it: what a PUT may say, and what a GET answers.

use std::borrow::Cow;
use std::iter::once;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use faas_sandbox::archive;
use faas_types::action::{
    Action, CodeDigest, Exec, Limits, MAX_CODE_BYTES, MAX_PAYLOAD_BYTES, MIN_MEMORY_MIB,
    NATIVE_KIND, NODE_KIND, PYTHON_KIND, Program, Runtime, SEQUENCE_KIND,
};
use faas_types::annotation_keys::DEFINITION_ANNOTATION;
use faas_types::annotations;
use faas_types::name::{FullName, MAX_NAME_BYTES};
use faas_types::pairs::{Pair, Pairs};
use faas_types::{clock, json};
use serde::{Deserialize, Serialize};

use super::entities::{check_parameters, next_version, parse};
use super::error::{ApiError, ApiResult};

pub(super) const TIMEOUT_MS: RangeInclusive<u32> = 100..=300_000;
pub(super) const LOGS_MIB: RangeInclusive<u32> = 0..=10;
pub(super) const CONCURRENCY: RangeInclusive<u32> = 1..=500;
/// Zipped code in base64, with parameters and annotations.
pub(crate) const MAX_PUT_BYTES: usize = MAX_CODE_BYTES / 3 * 4 + 3 * MAX_PAYLOAD_BYTES;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Put {
    exec: Option<ExecPut>,
    parameters: Option<Pairs>,
    annotations: Option<Pairs>,
    del_annotations: Option<Vec<String>>,
    limits: Option<LimitsPut>,
    version: Option<String>,
    publish: Option<bool>,
}

#[derive(Debug, Deserialize)]
struct ExecPut {
    kind: String,
    code: Option<String>,
    main: Option<String>,
    components: Option<Vec<String>>,
}

#[derive(Debug, Default, Deserialize)]
struct LimitsPut {
    timeout: Option<u32>,
    memory: Option<u32>,
    logs: Option<u32>,
    concurrency: Option<u32>,
}

/// Applies a PUT's body to the action that it replaces, if any. Also returns new code.
/// This may inflate a zip, so it belongs on a thread that may block.
pub(super) fn apply_put(
    body: Bytes,
    name: FullName,
    old: Option<&Action>,
    max_memory_mib: u32,
) -> ApiResult<(Action, Option<Bytes>)> {
    let put: Put = parse(&json::object(body, |_| ()).map_err(ApiError::malformed)?)?;
    let written = put.annotations.unwrap_or_default();
    let sends_definition = written.raw(DEFINITION_ANNOTATION).is_some();
    let sends_exec = put.exec.is_some();
    let (exec, code) = match (put.exec, old) {
        (Some(exec), _) => exec.resolve(&name.namespace)?,
        (None, Some(old)) => (old.exec.clone(), None),
        (None, None) => {
            return Err(ApiError::bad_request(
                "exec undefined: a new action needs its kind and code.",
            ));
        }
    };
    let old_limits = old.map(|old| old.limits).unwrap_or_default();
    let old_annotations = old.map(|old| old.annotations.clone()).unwrap_or_default();
    let family = exec.kind().split(':').next();
    let mut action = Action {
        version: next_version(put.version, old.map(|old| old.version.as_str()))?,
        publish: put.publish.or(old.map(|old| old.publish)).unwrap_or(false),
        parameters: put
            .parameters
            .or_else(|| old.map(|old| old.parameters.clone()))
            .unwrap_or_default(),
        annotations: old_annotations
            .without(&put.del_annotations.unwrap_or_default())
            .merged(written)
            .merged(vec![Pair::new("exec", &family)].into()),
        limits: put.limits.unwrap_or_default().apply(old_limits, max_memory_mib)?,
        updated_epoch_ms: clock::epoch_ms(),
        namespace: name.namespace,
        name: name.name,
        exec,
    };
    if sends_exec {
        faas_workflow::drop_stale_workflow(&mut action, code.as_deref(), old, sends_definition);
    }
    check_pairs(&action)?;
    Ok((action, code))
}

pub(crate) fn check_pairs(action: &Action) -> ApiResult<()> {
    check_parameters(&action.parameters)?;
    ApiError::check_size("annotations", action.annotations.size_bytes(), MAX_PAYLOAD_BYTES)?;
    if matches!(action.exec, Exec::Sequence(_)) {
        annotations::check_for_sequence(&action.annotations).map_err(ApiError::bad_request)?;
    }
    annotations::check(&action.annotations).map_err(ApiError::bad_request)
}

impl LimitsPut {
    fn apply(self, old: Limits, max_memory_mib: u32) -> ApiResult<Limits> {
        let choose = |name, unit, new: Option<u32>, old, allowed: RangeInclusive<u32>| match new {
            Some(value) if !allowed.contains(&value) => {
                let (least, most) = allowed.into_inner();
                Err(ApiError::bad_request(format!(
                    "The {name} limit {value} is outside the allowed {least} to {most}{unit}."
                )))
            }
            _ => Ok(new.unwrap_or(old)),
        };
        let memory_range = MIN_MEMORY_MIB..=max_memory_mib;
        let Self { timeout, memory, logs, concurrency } = self;
        Ok(Limits {
            timeout_ms: choose("timeout", " milliseconds", timeout, old.timeout_ms, TIMEOUT_MS)?,
            memory_mib: choose("memory", " MB", memory, old.memory_mib, memory_range)?,
            logs_mib: choose("logs", " MB", logs, old.logs_mib, LOGS_MIB)?,
            concurrency: choose("concurrency", "", concurrency, old.concurrency, CONCURRENCY)?,
        })
    }
}

impl ExecPut {
    fn resolve(self, namespace: &str) -> ApiResult<(Exec, Option<Bytes>)> {
        if self.kind == SEQUENCE_KIND {
            let resolve = |text: &String| FullName::resolve(text, namespace);
            let names = self.components.unwrap_or_default();
            return Ok((
                Exec::Sequence(names.iter().map(resolve).collect::<Result<_, _>>()?),
                None,
            ));
        }
        let kind = resolve_kind(self.kind)?;
        let text =
            self.code.ok_or_else(|| ApiError::malformed("'code' must be a string in 'exec'"))?;
        let main = self.main.filter(|main| !main.is_empty());
        ApiError::check_size("main", main.as_ref().map_or(0, String::len), MAX_NAME_BYTES)?;
        let zip = decode_base64(&text);
        let binary = zip.is_some();
        let code = zip.unwrap_or_else(|| text.into_bytes());
        ApiError::check_size("code", code.len(), MAX_CODE_BYTES)?;
        let program = Program { kind, code: CodeDigest::of(&code), binary, main };
        if program.is_zip(&code) {
            archive::check(&code, program.runtime())?;
        } else if !binary && program.runtime() == Runtime::Native {
            return Err(ApiError::bad_request(
                "A native action's code must be a shared library, or a zip that holds action.so, in base64.",
            ));
        }
        Ok((Exec::Program(program), Some(code.into())))
    }
}

/// The kinds that clients are told of. Other versions are accepted too.
pub(super) fn listed_kinds() -> Vec<String> {
    let pythons = (8..=14).map(|minor| format!("{PYTHON_KIND}.{minor}"));
    let nodes = (10..=24).step_by(2).map(|major| format!("nodejs:{major}"));
    once(PYTHON_KIND.into()).chain(pythons).chain(nodes).chain([NATIVE_KIND.into()]).collect()
}

/// Every kind of a language runs on the node's one interpreter for it.
pub(crate) fn resolve_kind(kind: String) -> ApiResult<String> {
    // Every record repeats the kind.
    ApiError::check_size("kind", kind.len(), MAX_NAME_BYTES)?;
    let is_numbered = |family| {
        kind.strip_prefix(family).is_some_and(|version: &str| version.parse::<u8>().is_ok())
    };
    match kind.as_str() {
        "python" | "python:default" | PYTHON_KIND => Ok(PYTHON_KIND.to_owned()),
        "nodejs" | "nodejs:default" => Ok(NODE_KIND.to_owned()),
        "native" | "native:default" | NATIVE_KIND => Ok(NATIVE_KIND.to_owned()),
        "blackbox" => Err(ApiError::bad_request(
            "The runtime 'blackbox' is not supported by this platform, which runs no Docker images. \
             Deploy the code as a Python, Node.js or native action.",
        )),
        _ if is_numbered("python:3.") || is_numbered("nodejs:") => Ok(kind),
        _ => Err(ApiError::bad_request(format_args!(
            "The specified runtime '{kind}' is not supported by this platform. Valid values are: \
             'python:default', '{PYTHON_KIND}', 'python:3.N', 'nodejs:default', 'nodejs:N', \
             'native:default', '{NATIVE_KIND}', '{SEQUENCE_KIND}'."
        ))),
    }
}

/// As in OpenWhisk, code is a zip if it looks like base64. The `base64` command wraps its lines.
pub(crate) fn decode_base64(text: &str) -> Option<Vec<u8>> {
    let unwrapped: Vec<u8> = text.trim().bytes().filter(|byte| !b"\r\n".contains(byte)).collect();
    BASE64_STANDARD.decode(unwrapped).ok().filter(|code| !code.is_empty())
}

#[derive(Serialize)]
pub(super) struct Document<'a> {
    /// With the package, if it is in one.
    namespace: String,
    name: String,
    version: &'a str,
    publish: bool,
    exec: ExecDocument<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<&'a Pairs>,
    annotations: &'a Pairs,
    limits: Limits,
    updated: u64,
}

#[derive(Default, Serialize)]
struct ExecDocument<'a> {
    kind: &'a str,
    binary: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    code: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    main: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    components: Vec<String>,
}

impl<'a> Document<'a> {
    pub(super) fn new(action: &'a Action, code: Option<&'a [u8]>) -> Self {
        let mut exec = ExecDocument { kind: action.exec.kind(), ..ExecDocument::default() };
        match &action.exec {
            Exec::Sequence(components) => {
                exec.components = components.iter().map(FullName::to_string).collect()
            }
            Exec::Program(program) => {
                let as_sent = |code| {
                    if program.binary {
                        BASE64_STANDARD.encode(code).into()
                    } else {
                        String::from_utf8_lossy(code)
                    }
                };
                (exec.binary, exec.main, exec.code) =
                    (program.binary, program.main.as_deref(), code.map(as_sent));
            }
        }
        let (namespace, name) = action.full_name().path_and_leaf();
        Self {
            namespace,
            name,
            version: &action.version,
            publish: action.publish,
            exec,
            parameters: Some(&action.parameters),
            annotations: &action.annotations,
            limits: action.limits,
            updated: action.updated_epoch_ms,
        }
    }

    /// As an item of a list.
    pub(super) fn brief(action: &'a Action) -> Self {
        Self { parameters: None, ..Self::new(action, None) }
    }
}
