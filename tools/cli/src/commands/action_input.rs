//! Turns `wsk`-style flags and files into the bodies of requests.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use faas_sandbox::kinds::{guess_kind, likely_runtimes};
use faas_types::action::{ELF_MAGIC, Runtime, SEQUENCE_KIND};
use faas_types::json;
use faas_types::pairs::Pair;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::entity;
use super::packing::zip_folder;

type Values = BTreeMap<String, Box<RawValue>>;

#[derive(Debug, clap::Args)]
pub struct Parameters {
    /// A parameter; VALUE is JSON if it reads as JSON, and a string otherwise
    #[arg(long = "param", short, num_args = 2, value_names = ["KEY", "VALUE"])]
    #[arg(allow_hyphen_values = true)]
    params: Vec<String>,
    /// A file that holds parameters as a JSON object
    #[arg(long, short = 'P', value_name = "FILE")]
    param_file: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct Annotations {
    /// An annotation
    #[arg(long = "annotation", short, num_args = 2, value_names = ["KEY", "VALUE"])]
    #[arg(allow_hyphen_values = true)]
    annotations: Vec<String>,
    /// A file that holds annotations as a JSON object
    #[arg(long, short = 'A', value_name = "FILE")]
    annotation_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Web {
    #[value(alias = "yes")]
    True,
    Raw,
    #[value(alias = "no")]
    False,
}

#[derive(Debug, clap::Args)]
pub struct Definition {
    /// A Python or JavaScript file, a shared library, a zip or a folder; with --sequence, a list like a,b,c
    #[arg(value_name = "CODE")]
    code: Option<String>,
    /// Make a sequence of the actions that CODE names
    #[arg(long, requires = "code", conflicts_with_all = ["kind", "main"])]
    sequence: bool,
    /// The runtime, such as nodejs:default [default: the action's own if CODE suits it, or what CODE looks like]
    #[arg(long, requires = "code")]
    kind: Option<String>,
    /// The function to call [default: the action's own, or main, or manx_main in a library]
    #[arg(long)]
    main: Option<String>,
    #[command(flatten)]
    parameters: Parameters,
    #[command(flatten)]
    annotations: Annotations,
    /// Export it as a web action, with final parameters; raw leaves requests unparsed
    #[arg(long, value_name = "HOW")]
    web: Option<Web>,
    /// Have the web action ask for this secret, or with `true` for a namespace's key
    #[arg(long, value_name = "SECRET", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    web_secure: Option<String>,
    /// An annotation to remove
    #[arg(long = "del-annotation", value_name = "KEY")]
    del_annotations: Vec<String>,
    #[command(flatten)]
    limits: Limits,
}

#[derive(Clone, Copy, Debug, clap::Args, Serialize)]
struct Limits {
    /// The time limit in milliseconds [default: 60000]
    #[arg(long, short, value_name = "MS")]
    timeout: Option<u32>,
    /// The memory limit in MB [default: 256]
    #[arg(long, short, value_name = "MB")]
    memory: Option<u32>,
    /// The log limit in MB [default: 10]
    #[arg(long = "logsize", short, value_name = "MB")]
    logs: Option<u32>,
    /// How many calls one Node.js or `async def` handler may have in progress [default: 1]
    #[arg(long, short, value_name = "CALLS")]
    concurrency: Option<u32>,
}

#[derive(Default, Serialize)]
struct Exec<'a> {
    kind: &'a str,
    code: Option<String>,
    main: Option<&'a str>,
    components: Option<Vec<&'a str>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Put<'a> {
    exec: Option<Exec<'a>>,
    parameters: Option<Vec<Pair>>,
    annotations: Vec<Pair>,
    del_annotations: &'a [String],
    limits: Limits,
}

impl Parameters {
    pub(super) fn payload(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.values()?)?)
    }

    /// Parameters are replaced as a whole, so an update that names none must not send any.
    pub(super) fn pairs(&self) -> Result<Option<Vec<Pair>>> {
        let has_any = self.param_file.is_some() || !self.params.is_empty();
        has_any.then(|| self.values().map(pairs)).transpose()
    }

    fn values(&self) -> Result<Values> {
        gather(self.param_file.as_deref(), &self.params)
    }
}

impl Annotations {
    pub(super) fn pairs(&self) -> Result<Vec<Pair>> {
        gather(self.annotation_file.as_deref(), &self.annotations).map(pairs)
    }
}

fn pairs(values: Values) -> Vec<Pair> {
    values.into_iter().map(|(key, value)| Pair { key, value, init: false }).collect()
}

impl Definition {
    /// The API takes a new `main` only with the code, so the stored code has to be sent back.
    pub(super) fn needs_old_code(&self) -> bool {
        self.code.is_none() && self.main.is_some()
    }

    /// `old` is the action that this updates.
    pub(super) fn body<'a>(&'a self, old: Option<&'a entity::Listed>) -> Result<impl Serialize> {
        let program = old.map(|old| &old.exec).filter(|exec| exec.kind != SEQUENCE_KIND);
        let mut parameters = self.parameters.pairs()?;
        // A new value must not move a secret from the environment into every call's payload.
        for pair in parameters.iter_mut().flatten() {
            let mut before = old.iter().flat_map(|old| &old.parameters);
            pair.init = before.any(|it| it.init && it.key == pair.key);
        }
        let exec = match (&self.code, self.main.as_deref()) {
            (Some(code), _) => Some(self.exec(code, program)?),
            (None, None) => None,
            (None, main) => {
                let old = program.context("--main needs CODE, or an action that has code")?;
                Some(Exec { kind: &old.kind, code: old.code.clone(), main, components: None })
            }
        };
        Ok(Put {
            exec,
            parameters,
            annotations: [self.web_annotations(), self.annotations.pairs()?].concat(),
            del_annotations: &self.del_annotations,
            limits: self.limits,
        })
    }

    fn web_annotations(&self) -> Vec<Pair> {
        let flags = self.web.into_iter().flat_map(|web| {
            let is_web = web != Web::False;
            [("web-export", is_web), ("raw-http", web == Web::Raw), ("final", is_web)]
        });
        let guard = self.web_secure.as_ref().map(|secret| match secret.parse::<bool>() {
            Ok(flag) => Pair::new("require-whisk-auth", &flag),
            Err(_) => Pair::new("require-whisk-auth", secret),
        });
        flags.map(|(key, value)| Pair::new(key, &value)).chain(guard).collect()
    }

    /// The API replaces all of `exec`, so this repeats what the flags leave as it is.
    fn exec<'a>(&'a self, code: &'a str, old: Option<&'a entity::Exec>) -> Result<Exec<'a>> {
        if self.sequence {
            let components = Some(code.split(',').map(str::trim).collect());
            return Ok(Exec { kind: SEQUENCE_KIND, components, ..Exec::default() });
        }
        let bytes = read_code(Path::new(code))?;
        let runtimes = match &self.kind {
            Some(kind) => vec![Runtime::of_kind(kind)],
            None => likely_runtimes(code, &bytes),
        };
        let old = old.filter(|old| runtimes.contains(&Runtime::of_kind(&old.kind)));
        let kind = self.kind.as_deref().or(old.map(|old| old.kind.as_str()));
        Ok(Exec {
            kind: kind.unwrap_or_else(|| guess_kind(code, &bytes)),
            code: Some(encode(code, bytes).with_context(|| format!("cannot read {code}"))?),
            main: self.main.as_deref().or(old.and_then(|old| old.main.as_deref())),
            components: None,
        })
    }
}

/// Flags override the file.
fn gather(file: Option<&Path>, flags: &[String]) -> Result<Values> {
    let read = |path: &Path| -> Result<Values> {
        let text = utf8(fs::read(path)?)?;
        Ok(serde_json::from_slice(json::trim(text.as_bytes()))?)
    };
    let from_file = file.map(|path| {
        read(path).with_context(|| format!("cannot read {} as a JSON object", path.display()))
    });
    let mut values = from_file.transpose()?.unwrap_or_default();
    for pair in flags.chunks_exact(2) {
        let value = serde_json::from_str(&pair[1]).or_else(|_| to_raw_value(&pair[1]))?;
        values.insert(pair[0].clone(), value);
    }
    Ok(values)
}

pub(super) fn utf8(bytes: Vec<u8>) -> Result<String> {
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(text),
        _ => bail!("it is not UTF-8 text; save it as UTF-8"),
    }
}

/// A folder is zipped.
pub(super) fn read_code(path: &Path) -> Result<Vec<u8>> {
    let read = if path.is_dir() { zip_folder(path) } else { fs::read(path).map_err(Into::into) };
    read.with_context(|| format!("cannot read {}", path.display()))
}

pub(super) fn is_binary(name: &str, bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(ELF_MAGIC) || name.ends_with(".zip")
}

fn encode(name: &str, bytes: Vec<u8>) -> Result<String> {
    if is_binary(name, &bytes) { Ok(BASE64_STANDARD.encode(bytes)) } else { utf8(bytes) }
}
