//! What to simulate: settings from TOML, checked, with the files that they name loaded.

mod check;
mod layers;
pub(crate) mod path;
mod plan;
mod timetable;
mod traces;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use manx_protocol::config::explain;
use serde::de::DeserializeOwned;
use toml::Value;

use self::check::{Problem, refuse};
use self::layers::{Layer, overlay};
use self::path::Step;
pub use self::plan::{Case, DEFAULTS, PRESETS, Plan};
use self::timetable::Timetable;
use self::traces::Traces;
use crate::ModelError;
use crate::settings::{Arrivals, Footprint, Service, Settings};
use crate::stream::{Recorded, Stream, Synthetic};

const MAX_STEPS_PER_REQUEST: f64 = 100_000.0;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub settings: Settings,
    /// In the order of `settings.service`.
    pub(crate) programs: Vec<Program>,
    pub(crate) batch_job: Stream,
    pub(crate) timetable: Option<Arc<Timetable>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Program {
    pub(crate) steps: Vec<Step>,
    pub(crate) stream: Stream,
    pub(crate) instructions: f64,
    pub(crate) instructions_per_step: f64,
    /// How often it runs for each request to the server.
    pub(crate) visits: f64,
}

/// Loads each file once for all the cases of a plan.
struct Files<'a> {
    folder: &'a Path,
    traces: HashMap<(PathBuf, u32), Arc<Recorded>>,
    timetables: HashMap<PathBuf, Arc<Timetable>>,
}

impl<'a> Files<'a> {
    fn new(folder: &'a Path) -> Self {
        Self { folder, traces: HashMap::new(), timetables: HashMap::new() }
    }

    fn stream(&mut self, footprint: &Footprint, sampling: u32) -> Result<Stream, ModelError> {
        let Some(path) = &footprint.trace else {
            return Ok(Stream::Synthetic(Synthetic::new(footprint, sampling)));
        };
        let key = (self.folder.join(path), sampling);
        if !self.traces.contains_key(&key) {
            self.traces.insert(key.clone(), Recorded::load(&key.0, sampling)?.into());
        }
        Ok(Stream::Recorded(Arc::clone(&self.traces[&key])))
    }

    fn timetable(&mut self, path: &Path) -> Result<Arc<Timetable>, ModelError> {
        let path = self.folder.join(path);
        if !self.timetables.contains_key(&path) {
            self.timetables.insert(path.clone(), Timetable::load(&path)?.into());
        }
        Ok(Arc::clone(&self.timetables[&path]))
    }
}

impl Scenario {
    fn from_layer(mut layer: Layer, files: &mut Files<'_>) -> Result<Self, ModelError> {
        layer.check_numbers()?;
        let settings = read_settings(&mut layer)?;
        let blame = |Problem { keys, message }| layer.blame(&keys, message);
        check::check(&settings).map_err(blame)?;
        let (steps, sampling) =
            (compile_paths(&settings, files.folder).map_err(blame)?, settings.run.sampling);
        let visits = count_visits(&settings, &steps).map_err(blame)?;
        let mut programs = Vec::new();
        let naming = |keys: &str, error: ModelError| match error {
            ModelError::Read { .. } => blame(refuse(keys, format_args!("is not usable: {error}"))),
            _ => error,
        };
        for (((name, service), steps), visits) in settings.service.iter().zip(steps).zip(visits) {
            let keys = format!("service.{name}.footprint.trace every_service.footprint.trace");
            let stream =
                files.stream(&service.footprint, sampling).map_err(|error| naming(&keys, error))?;
            let instructions = service.instructions.unwrap_or(stream.recorded_instructions());
            let runs = path::repeats(&steps).filter(|(step, _)| *step == Step::Cpu);
            let instructions_per_step =
                instructions / runs.map(|(_, times)| times).sum::<f64>().max(1.0);
            programs.push(Program { steps, stream, instructions, instructions_per_step, visits });
        }
        let file =
            settings.load.file.as_ref().filter(|_| settings.load.arrivals == Arrivals::Recorded);
        let timetable = file
            .map(|path| files.timetable(path))
            .transpose()
            .map_err(|error| naming("load.file", error))?;
        let seconds =
            timetable.as_ref().map_or(0.0, |it| it.gaps[0] * f64::from(settings.run.requests));
        if seconds / settings.load.speed > check::MAX_SECONDS {
            return Err(blame(refuse(
                "load.speed load.file",
                "is so low that the run passes 11 days",
            )));
        }
        let batch_job = files
            .stream(&settings.harvest.job, sampling)
            .map_err(|error| naming("harvest.job.trace", error))?;
        Ok(Self { settings, programs, batch_job, timetable })
    }
}

fn read_settings(layer: &mut Layer) -> Result<Settings, ModelError> {
    let common = layer.table.get("every_service").and_then(Value::as_table).cloned();
    let services = layer.table.entry("service").or_insert(toml::Table::new().into()).as_table_mut();
    for own in services.into_iter().flatten().filter_map(|(_, own)| own.as_table_mut()) {
        let mut whole = common.clone().unwrap_or_default();
        overlay(&mut whole, own);
        *own = whole;
    }
    // So that an error there is not blamed on a service that inherits it.
    layer.table.remove("service").map(|services| layer.table.insert("service".into(), services));
    deserialize(layer)
}

/// Settings of another kind: a preset, under a file and then flags. The file's table `replaced`
/// takes the place of the preset's. `check` returns a key and what is wrong with it.
pub(crate) fn read_layered<T: DeserializeOwned>(
    preset: &str,
    replaced: &str,
    file: Option<&Path>,
    changes: &[(String, String)],
    check: impl FnOnce(&T) -> Result<(), (String, String)>,
) -> Result<T, ModelError> {
    let mut whole = Layer::built_in(preset);
    if let Some(file) = file {
        let text = crate::read_text(file, plan::MAX_FILE_BYTES)?;
        let mut layer = Layer::parse(&text, &file.display().to_string())?;
        layer.take_version(plan::VERSION)?;
        whole.table.retain(|key, _| key != replaced || !layer.table.contains_key(key));
        whole.cover(&layer);
    }
    for (key, value) in changes {
        whole.cover(&Layer::single(key, plan::flag_value(value), &format!("--set {key}")));
    }
    whole.check_numbers()?;
    let settings = deserialize(&whole)?;
    check(&settings)
        .map_err(|(key, problem)| whole.blame(&[&key], format!("`{key}` {problem}")))?;
    Ok(settings)
}

fn deserialize<T: DeserializeOwned>(layer: &Layer) -> Result<T, ModelError> {
    serde_path_to_error::deserialize(layer.table.clone()).map_err(|error| {
        let (path, cause) = (error.path().to_string(), explain(error.inner().message()));
        let key = path.split('[').next().unwrap_or_default();
        layer.blame(
            &[key],
            if cause.starts_with("unknown key") { cause } else { format!("`{key}`: {cause}") },
        )
    })
}

fn path_keys(name: &str) -> String {
    format!("service.{name}.path every_service.path")
}

fn compile_paths(settings: &Settings, folder: &Path) -> Result<Vec<Vec<Step>>, Problem> {
    let file = settings.accelerators.traces.as_ref().map(|file| folder.join(file));
    let traces = Traces::read(file.as_deref())
        .map_err(|error| refuse("accelerators.traces", format_args!("is not usable: {error}")))?;
    let names = Vec::from_iter(settings.service.keys().map(String::as_str));
    let compile = |(name, service): (&String, &Service)| {
        let compiled = path::compile(&service.path, &names, &traces);
        compiled.map_err(|why| refuse(&path_keys(name), format_args!("is not valid: {why}")))
    };
    settings.service.iter().map(compile).collect()
}

/// Passes each service's visits on to those that it calls, once all of its own callers have.
fn count_visits(settings: &Settings, steps: &[Vec<Step>]) -> Result<Vec<f64>, Problem> {
    let calls = |service: usize| {
        path::repeats(&steps[service]).filter_map(|(step, times)| match step {
            Step::Call(callee) => Some((callee, times)),
            _ => None,
        })
    };
    let shares: f64 = settings.service.values().map(|service| service.share).sum();
    let mut visits =
        Vec::from_iter(settings.service.values().map(|service| service.share / shares));
    let mut callers = vec![0; steps.len()];
    (0..steps.len()).flat_map(calls).for_each(|(callee, _)| callers[callee] += 1);
    let mut order = Vec::from_iter((0..steps.len()).filter(|&service| callers[service] == 0));
    let mut done = 0;
    while let Some(&service) = order.get(done) {
        done += 1;
        for (callee, times) in calls(service) {
            visits[callee] += visits[service] * times;
            callers[callee] -= 1;
            order.extend((callers[callee] == 0).then_some(callee));
        }
    }
    let keys =
        |service| path_keys(settings.service.get_index(service).map_or("", |(name, _)| name));
    if let Some(service) = callers.iter().position(|&left| left > 0) {
        return Err(refuse(&keys(service), "is reached by calls that go round in a circle"));
    }
    let mut lengths = vec![0.0; steps.len()];
    for service in order.into_iter().rev() {
        let own: f64 = path::repeats(&steps[service]).map(|(_, times)| times).sum();
        lengths[service] =
            own + calls(service).map(|(callee, times)| lengths[callee] * times).sum::<f64>();
        if lengths[service] > MAX_STEPS_PER_REQUEST {
            let problem = format!("takes over {MAX_STEPS_PER_REQUEST} steps, with its calls");
            return Err(refuse(&keys(service), problem));
        }
    }
    Ok(visits)
}
