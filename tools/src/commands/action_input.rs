//! Turns `wsk`-style flags and files into the bodies of action requests.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Cursor, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use manx_faas::entity::action::{ELF_MAGIC, Runtime, SEQUENCE_KIND};
use manx_faas::entity::pairs::Pair;
use manx_faas::json;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use zip::write::SimpleFileOptions;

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
pub struct Definition {
    /// A Python or JavaScript file, a shared library, a zip or a folder; with --sequence, a list like a,b,c
    #[arg(value_name = "CODE")]
    code: Option<String>,
    /// Make a sequence of the actions that CODE names
    #[arg(long, requires = "code", conflicts_with_all = ["kind", "main"])]
    sequence: bool,
    /// The runtime, such as nodejs:default [default: what CODE looks like]
    #[arg(long, requires = "code")]
    kind: Option<String>,
    /// The function to call [default: main, or manx_main in a library]
    #[arg(long, requires = "code")]
    main: Option<String>,
    #[command(flatten)]
    parameters: Parameters,
    /// An annotation
    #[arg(long = "annotation", short, num_args = 2, value_names = ["KEY", "VALUE"])]
    #[arg(allow_hyphen_values = true)]
    annotations: Vec<String>,
    /// A file that holds annotations as a JSON object
    #[arg(long, short = 'A', value_name = "FILE")]
    annotation_file: Option<PathBuf>,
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

    fn values(&self) -> Result<Values> {
        gather(self.param_file.as_deref(), &self.params)
    }
}

impl Definition {
    pub(super) fn body(&self) -> Result<String> {
        let pairs = |values: Values| {
            values.into_iter().map(|(key, value)| Pair { key, value, init: false }).collect()
        };
        // Parameters are replaced as a whole, so an update that names none must not send any.
        let has_parameters =
            self.parameters.param_file.is_some() || !self.parameters.params.is_empty();
        Ok(serde_json::to_string(&Put {
            exec: self.code.as_deref().map(|code| self.exec(code)).transpose()?,
            parameters: has_parameters.then(|| self.parameters.values().map(pairs)).transpose()?,
            annotations: pairs(gather(self.annotation_file.as_deref(), &self.annotations)?),
            del_annotations: &self.del_annotations,
            limits: self.limits,
        })?)
    }

    fn exec<'a>(&'a self, code: &'a str) -> Result<Exec<'a>> {
        if self.sequence {
            let components = Some(code.split(',').map(str::trim).collect());
            return Ok(Exec { kind: SEQUENCE_KIND, components, ..Exec::default() });
        }
        let bytes = read_bytes(Path::new(code)).with_context(|| format!("cannot read {code}"))?;
        let guess = guess_kind(code, &bytes);
        Ok(Exec {
            kind: self.kind.as_deref().unwrap_or(guess),
            code: Some(encode(code, bytes).with_context(|| format!("cannot read {code}"))?),
            main: self.main.as_deref(),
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

fn utf8(bytes: Vec<u8>) -> Result<String> {
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(text),
        _ => bail!("it is not UTF-8 text; save it as UTF-8"),
    }
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    if path.is_dir() { zip_folder(path) } else { Ok(fs::read(path)?) }
}

fn encode(name: &str, bytes: Vec<u8>) -> Result<String> {
    let is_binary =
        bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(ELF_MAGIC) || name.ends_with(".zip");
    if is_binary { Ok(BASE64_STANDARD.encode(bytes)) } else { utf8(bytes) }
}

/// From a file's extension or, for a zip, from the entry point that is nearest its top.
fn guess_kind(name: &str, bytes: &[u8]) -> &'static str {
    let kinds = [
        (Runtime::Python, "python:default"),
        (Runtime::Node, "nodejs:default"),
        (Runtime::Native, "native:default"),
    ];
    let zip = zip::ZipArchive::new(Cursor::new(bytes)).ok();
    let depth = |runtime: Runtime| {
        let files = zip.iter().flat_map(|zip| zip.file_names()).map(|file| file.split('/'));
        let is_entry = |parts: &std::str::Split<'_, char>| {
            parts.clone().next_back().is_some_and(|last| runtime.entry_points().contains(&last))
        };
        files.filter(is_entry).map(Iterator::count).min().unwrap_or(usize::MAX)
    };
    let is_script = [".js", ".mjs", ".cjs"].iter().any(|extension| name.ends_with(extension));
    let rank = |&(runtime, _): &(Runtime, _)| match runtime {
        Runtime::Node if is_script => 0,
        Runtime::Native if bytes.starts_with(ELF_MAGIC) => 0,
        _ => depth(runtime),
    };
    kinds.into_iter().min_by_key(rank).map_or(kinds[0].1, |(_, kind)| kind)
}

/// Links are followed, as `zip -r` follows them.
fn zip_folder(folder: &Path) -> Result<Vec<u8>> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let walk = walkdir::WalkDir::new(folder).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(|entry| entry.file_name() != ".git") {
        let entry = entry?;
        if entry.file_type().is_file() {
            let options = SimpleFileOptions::default()
                .unix_permissions(entry.metadata()?.permissions().mode());
            zip.start_file_from_path(entry.path().strip_prefix(folder)?, options)?;
            zip.write_all(&fs::read(entry.path())?)?;
        } else if entry.depth() > 0 && entry.file_type().is_dir() {
            let name = entry.path().strip_prefix(folder)?;
            zip.add_directory_from_path(name, SimpleFileOptions::default())?;
        }
    }
    Ok(zip.finish()?.into_inner())
}
