//! Sizes each function's tile: by its annotation, a stored size, the forest, or profiling.
//!
//! A function advances one stage for each window of calls. Only one is profiled at a time.

use std::collections::BTreeMap;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use manx_host::{footprint, thread};
use manx_policy::tiles::sizing::{Drift, Sizes};
use manx_policy::tiles::{FunctionTraits, Tile};
use manx_protocol::messages::cache::Source;
use manx_types::caches::{CacheGeometry, CacheLevel};

use super::profiles::{Profiles, Sized};
use super::trial::Trial;
use super::{Function, Profiler};

const WINDOW_CALLS: u64 = 20;
/// After this long, a trial that has had too few calls is replaced by a simulation.
const LONGEST_TRIAL: Duration = Duration::from_secs(120);
const MEASURED_PROCESSES: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct SizingContext {
    pub geometry: CacheGeometry,
    pub slowdown: f64,
    /// Whether a tile would be in force in each cache, so that counters could judge it.
    pub enforced: [bool; 2],
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    /// Its first calls import modules, so they are not measured.
    New,
    Measuring,
    Waiting(FunctionTraits),
    Sized(Sized),
    Failed,
}

#[derive(Debug)]
struct FunctionState {
    stage: Stage,
    /// The tile that it had before its running time drifted.
    outgrown: Option<Sized>,
    drift: Drift,
    /// Its total calls and running time when the window began.
    window: (u64, u64),
    calls: u64,
    called_at: Instant,
}

#[derive(Debug)]
enum Work {
    Counting(Trial, Instant),
    Simulating(JoinHandle<Result<Sizes, String>>),
}

#[derive(Debug, Default)]
pub(super) struct TileSizer {
    pub profiles: Profiles,
    pub profiler: Option<Profiler>,
    pub problem: Option<String>,
    states: BTreeMap<u64, FunctionState>,
    work: Option<(u64, Work)>,
}

fn traits(function: &Function, running_us: f64) -> Option<FunctionTraits> {
    let footprints =
        function.pids.iter().rev().take(MEASURED_PROCESSES).filter_map(|&pid| footprint::read(pid));
    let [code_kib, data_kib] = footprints.max_by_key(|[code, data]| code.saturating_add(*data))?;
    Some(FunctionTraits { code_kib, data_kib, running_us })
}

fn tile_of(sizes: &[u32], geometry: CacheGeometry, enforced: [bool; 2]) -> Tile {
    let ways =
        |at: usize| if enforced[at] && sizes[at] < geometry[at].ways { sizes[at] } else { 0 };
    Tile::of(&[ways(0), ways(1)])
}

impl FunctionState {
    /// The mean running time, if a window has closed.
    fn close_window(&mut self, function: &Function) -> Option<f64> {
        let totals = (function.report.calls, function.report.running_us);
        if std::mem::replace(&mut self.calls, totals.0) != totals.0 {
            self.called_at = Instant::now();
        }
        let calls =
            Some(totals.0.saturating_sub(self.window.0)).filter(|&it| it >= WINDOW_CALLS)?;
        let running_us = totals.1.saturating_sub(std::mem::replace(&mut self.window, totals).1);
        Some(running_us.max(1) as f64 / calls as f64)
    }

    /// The next stage, after a window in which the function had the whole cache.
    fn measured(
        &self,
        traits: FunctionTraits,
        profiles: &Profiles,
        geometry: CacheGeometry,
    ) -> Stage {
        let sized = |tile, source| Stage::Sized(Sized { tile, source, traits, geometry });
        match self.outgrown {
            // It is as fast as ever without its tile, so the tile was too small.
            Some(old) if Drift::is_usual(old.traits.running_us, traits.running_us) => {
                let doubled =
                    CacheLevel::BOTH.map(|it| 2 * old.tile.ways(it, geometry[it as usize].ways));
                sized(tile_of(&doubled, geometry, [true; 2]), old.source)
            }
            Some(_) => Stage::Waiting(traits),
            None => match profiles.forest().and_then(|forest| forest.size(traits, geometry)) {
                Some(tile) => sized(tile, Source::Forest),
                None => Stage::Waiting(traits),
            },
        }
    }
}

impl TileSizer {
    pub fn tile(
        &self,
        function: &Function,
        context: Option<SizingContext>,
    ) -> Option<(Tile, Source)> {
        if let Some(tile) = function.report.tile {
            return Some((tile, Source::Annotation));
        }
        match (&self.work, self.states.get(&function.id)?.stage, context) {
            (Some((id, Work::Counting(trial, _))), _, Some(context)) if *id == function.id => {
                Some((tile_of(&trial.sizes, context.geometry, context.enforced), Source::Trial))
            }
            (_, Stage::Sized(sized), _) => Some((sized.tile, sized.source)),
            _ => None,
        }
    }

    pub fn unused_for(&self, id: u64) -> Duration {
        self.states.get(&id).map_or(Duration::MAX / 2, |state| state.called_at.elapsed())
    }

    /// With no `context`, only annotations give tiles.
    pub fn round(&mut self, functions: &[Function], context: Option<SizingContext>) {
        self.states.retain(|id, _| functions.iter().any(|function| function.id == *id));
        // A simulation cannot be stopped, and no other may start beside it.
        self.work.take_if(|(id, work)| match work {
            Work::Simulating(job) => job.is_finished() && !self.states.contains_key(id),
            Work::Counting(..) => context.is_none() || !self.states.contains_key(id),
        });
        for function in functions {
            let stored = || self.profiles.get(&function.key(), context?.geometry);
            let state = self.states.entry(function.id).or_insert_with(|| FunctionState {
                stage: stored().map_or(Stage::New, Stage::Sized),
                outgrown: None,
                drift: Drift::default(),
                window: (0, 0),
                calls: 0,
                called_at: Instant::now(),
            });
            let running_us = state.close_window(function);
            let Some(context) = context.filter(|_| function.report.tile.is_none()) else {
                continue;
            };
            let stage = match (state.stage, running_us) {
                (Stage::Waiting(traits), _) => {
                    self.profile(function, traits, context, running_us.is_some())
                }
                (_, None) | (Stage::Failed, _) => continue,
                (Stage::New, _) => {
                    function
                        .pids
                        .iter()
                        .rev()
                        .take(MEASURED_PROCESSES)
                        .for_each(|&pid| footprint::restart(pid));
                    Stage::Measuring
                }
                (Stage::Measuring, Some(us)) => traits(function, us)
                    .map_or(Stage::New, |it| state.measured(it, &self.profiles, context.geometry)),
                (Stage::Sized(sized), Some(us))
                    if state.drift.observe(sized.traits.running_us, us) =>
                {
                    tracing::info!("{} has drifted, and will be sized again", function.report.name);
                    (state.outgrown, state.drift) = (Some(sized), Drift::default());
                    Stage::New
                }
                (Stage::Sized(_), _) => continue,
            };
            if let Stage::Sized(sized) = stage {
                tracing::info!(
                    "{} gets the tile {} ({})",
                    function.report.name,
                    sized.tile,
                    sized.source
                );
                self.profiles.insert(function.key(), sized);
            }
            self.states.entry(function.id).and_modify(|state| state.stage = stage);
        }
    }

    fn profile(
        &mut self,
        function: &Function,
        traits: FunctionTraits,
        context: SizingContext,
        has_closed: bool,
    ) -> Stage {
        let SizingContext { geometry, enforced, slowdown } = context;
        let sized = |sizes: Sizes, enforced, source| {
            Stage::Sized(Sized {
                tile: tile_of(&sizes, geometry, enforced),
                source,
                traits,
                geometry,
            })
        };
        let work = match self.work.take_if(|(id, _)| *id == function.id).map(|(_, work)| work) {
            None if self.work.is_some() => return Stage::Waiting(traits),
            None => {
                let whole = [0, 1].map(|at| if enforced[at] { geometry[at].ways } else { 1 });
                let trial = || Trial::start(function, whole.into(), slowdown, geometry[0].kib).ok();
                let trial = enforced.contains(&true).then(trial).flatten();
                trial.map(|trial| Work::Counting(trial, Instant::now()))
            }
            Some(Work::Counting(_, began)) if began.elapsed() > LONGEST_TRIAL => None,
            Some(Work::Counting(..)) if enforced == [false; 2] => None,
            Some(Work::Counting(mut trial, began)) if has_closed => match trial.advance(function) {
                Ok(Some(sizes)) => return sized(sizes, enforced, Source::Counters),
                Ok(None) => Some(Work::Counting(trial, began)),
                Err(_) => None,
            },
            Some(Work::Simulating(job)) if job.is_finished() => {
                return match job.join().unwrap_or_else(|_| Err("it failed".into())) {
                    Ok(sizes) => sized(sizes, [true; 2], Source::Model),
                    Err(problem) => {
                        self.problem = Some(format!("the model cannot size tiles here: {problem}"));
                        Stage::Failed
                    }
                };
            }
            unfinished => unfinished,
        };
        let simulate = || {
            let profiler = self.profiler?;
            let job = move || {
                let _ = thread::set_class(0, thread::Class::IDLE);
                profiler(traits, geometry, slowdown)
            };
            std::thread::Builder::new()
                .name("agent-model".into())
                .spawn(job)
                .ok()
                .map(Work::Simulating)
        };
        self.work = work.or_else(simulate).map(|work| (function.id, work));
        if self.work.is_some() { Stage::Waiting(traits) } else { Stage::Failed }
    }
}
