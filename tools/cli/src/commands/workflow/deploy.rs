//! `manx workflow deploy`

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use faas_sandbox::SDK_FILES;
use faas_types::action::PYTHON_KIND;
use faas_types::annotation_keys::{
    DEFINITION_ANNOTATION, NON_SPECULATIVE_ANNOTATION, PURE_ANNOTATION, RESUME_ANNOTATION,
    SPECULATE_ANNOTATION, TARGET_ANNOTATION,
};
use faas_types::json;
use faas_types::pairs::Pair;
use faas_workflow::PLACEHOLDER;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use ureq::http::Method;

use crate::commands::action_input::{read_code, utf8};
use crate::commands::entity::{Collection, Settings};

const DESCRIBE: &str = "import sys
sys.path[0] = sys.argv[1]
from manx import workflow
workflow._describe(*sys.argv[2:])";

#[derive(Debug, clap::Args)]
pub struct Options {
    name: String,
    /// A Python file that builds a workflow named `main`, or a definition in JSON
    file: PathBuf,
    /// Start later stages early, on guesses
    #[arg(long)]
    speculate: bool,
    /// After a crash, go on from the last stage that was stored; a stage may then run twice
    #[arg(long)]
    resume: bool,
    /// The latency target
    #[arg(long, value_name = "MS")]
    slo_ms: Option<u32>,
    /// The interpreter that reads FILE, which needs the packages that FILE imports
    #[arg(long, value_name = "PATH", default_value = "python3")]
    python: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Deserialize)]
struct Description {
    definition: Box<RawValue>,
    /// Each with the annotations that are true of it.
    functions: BTreeMap<String, Vec<String>>,
}

#[derive(Serialize)]
struct Exec<'a> {
    kind: &'a str,
    code: &'a str,
    main: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Put<'a> {
    exec: Exec<'a>,
    parameters: Option<Vec<Pair>>,
    annotations: Vec<Pair>,
    del_annotations: Vec<&'a str>,
}

impl<'a> Put<'a> {
    /// Those of `managed` that an earlier deployment set, and this one does not, are removed.
    fn new(code: &'a str, main: &'a str, annotations: Vec<Pair>, managed: &[&'a str]) -> Self {
        let is_unset = |key: &&str| annotations.iter().all(|pair| pair.key != *key);
        let del_annotations = managed.iter().copied().filter(is_unset).collect();
        let exec = Exec { kind: PYTHON_KIND, code, main };
        Self { exec, parameters: None, annotations, del_annotations }
    }
}

fn run_builder(Options { name, file, python, .. }: &Options) -> Result<Description> {
    let folder = tempfile::tempdir()?;
    let (package, output) = (folder.path().join("manx"), folder.path().join("description"));
    fs::create_dir(&package)?;
    SDK_FILES.iter().try_for_each(|(name, text)| fs::write(package.join(name), text))?;
    let status = Command::new(python)
        .args(["-B", "-c", DESCRIBE])
        .args([folder.path(), file, Path::new(name), &output])
        // Clients are made at import, and connect later. This name never resolves.
        .env("REDIS_URL", "redis://storage.invalid")
        .stdin(Stdio::null())
        .status()
        .with_context(|| format!("cannot run {}; name one with --python", python.display()))?;
    ensure!(status.success() && output.exists(), "Python stopped, with {status}");
    Ok(serde_json::from_slice(&fs::read(output)?)?)
}

fn describe(options: &Options, text: &str) -> Result<Description> {
    match options.file.extension().and_then(|it| it.to_str()).map(str::to_lowercase).as_deref() {
        Some("py") => run_builder(options),
        Some("json") => {
            let definition = serde_json::from_slice(json::trim(text.as_bytes()))?;
            Ok(Description { definition, functions: BTreeMap::new() })
        }
        _ => {
            bail!("its name must end in .py or .json; Composer's own `deploy` takes a composition")
        }
    }
}

fn workflow_put<'a>(options: &Options, definition: &RawValue) -> Result<Put<'a>> {
    let given = options.settings.put()?;
    let flags = [(SPECULATE_ANNOTATION, options.speculate), (RESUME_ANNOTATION, options.resume)];
    let annotations =
        (flags.iter().filter(|(_, is_on)| *is_on).map(|(key, _)| Pair::new(key, &true)))
            .chain(options.slo_ms.map(|ms| Pair::new(TARGET_ANNOTATION, &ms)))
            .chain(given.annotations.into_iter().flatten())
            .chain([Pair::new(DEFINITION_ANNOTATION, &definition)]);
    let managed = [SPECULATE_ANNOTATION, RESUME_ANNOTATION, TARGET_ANNOTATION];
    let put = Put::new(PLACEHOLDER, "main", annotations.collect(), &managed);
    Ok(Put { parameters: given.parameters, ..put })
}

pub(super) fn run(actions: &Collection, options: &Options) -> Result<()> {
    let unreadable = || format!("cannot read a workflow from {}", options.file.display());
    let text = utf8(read_code(&options.file)?).with_context(unreadable)?;
    let Description { definition, functions } =
        describe(options, &text).with_context(unreadable)?;
    let workflow = workflow_put(options, &definition)?;

    // Functions that exist change last, so that a workflow that is refused changes none of them.
    let mut existing = Vec::new();
    for (function, marks) in &functions {
        let annotations = marks.iter().map(|key| Pair::new(key, &true)).collect();
        let put =
            Put::new(&text, function, annotations, &[PURE_ANNOTATION, NON_SPECULATIVE_ANNOTATION]);
        let name = format!("{}.{function}", options.name);
        let path = format!("{}?code=false", actions.path(&name));
        match actions.client.send(Method::GET, &path, "")?.status {
            200 => existing.push((name, put)),
            _ => actions.put(&name, &put, false)?,
        }
    }
    actions.put(&options.name, &workflow, true)?;
    existing.iter().try_for_each(|(name, put)| actions.put(name, put, true))
}
