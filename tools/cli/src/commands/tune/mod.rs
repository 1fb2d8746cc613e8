//! `manx tune`

mod inputs;
mod report;
mod search;
mod space;

use std::num::NonZeroU16;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use faas_invoke::trials::{Allotments, Plan, Results};
use faas_types::allotment::Allotment;
use faas_types::annotation_keys::{CORES_ANNOTATION, HANDLERS_ANNOTATION};
use faas_types::pairs::Pair;
use serde_json::json;
use ureq::http::Method;

use self::report::{Report, Tried};
use self::search::{Sample, Search};
use self::space::Space;
use super::draft::Draft;
use super::entity::{Collection, escape_name, split};
use super::{positive, progress, python};
use crate::client::{Target, output};
use crate::interruption;

const LEAST_ROUNDS: usize = 3;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A sequence, a composition or a single action
    workflow: String,
    /// The latency that 99% of its invocations should keep within
    #[arg(long, value_name = "N", value_parser = positive)]
    slo_ms: f64,
    /// Sample inputs: a JSON object, an array of them, or one a line. It may be repeated
    #[arg(long, value_name = "FILE", required = true)]
    input: Vec<PathBuf>,
    /// The load to tune for, as invocations at once
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// Rounds of those to measure in each sample [default: enough for every input, and 3 or more]
    #[arg(long, value_name = "N")]
    rounds: Option<NonZeroU16>,
    /// How many settings to try
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..=1000))]
    samples: u16,
    /// Go by only this many of the latest samples
    #[arg(long, value_name = "N", default_value_t = 60, value_parser = clap::value_parser!(u16).range(9..=200))]
    window: u16,
    /// The most handlers to try for a stage [default: --parallel]
    #[arg(long, value_name = "N")]
    max_handlers: Option<NonZeroU16>,
    /// The GiB of memory that cost as much as a core
    #[arg(long, value_name = "N", default_value_t = 4.0, value_parser = positive)]
    gib_per_core: f64,
    /// For the search's random choices
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u32,
    /// Give the stages the settings that are found, if those meet the target
    #[arg(long)]
    apply: bool,
    /// An interpreter that has scikit-learn
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Write a report with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

/// Runs the workflow on the server.
struct Bench<'a> {
    actions: Collection,
    workflow: &'a str,
    plan: Plan,
}

impl Bench<'_> {
    fn run(&mut self, allotments: Allotments) -> Result<Results> {
        self.plan.allotments = allotments;
        let path = format!("/manx/v1/trials/{}", escape_name(split(self.workflow).1));
        let reply =
            self.actions.client.send(Method::POST, &path, &serde_json::to_string(&self.plan)?)?;
        reply.checked().with_context(|| format!("cannot try {}", self.workflow))?.parse()
    }

    fn apply(&self, name: &str, Allotment { caps, memory_mib }: Allotment) -> Result<()> {
        let annotations = [
            Pair::new(CORES_ANNOTATION, &caps.cores),
            Pair::new(HANDLERS_ANNOTATION, &caps.handlers),
        ];
        let body = json!({"annotations": annotations, "limits": {"memory": memory_mib}});
        let path = format!("{}?overwrite=true", self.actions.path(name));
        let reply = self.actions.client.send(Method::PUT, &path, &body.to_string())?;
        reply.checked().map(drop).with_context(|| format!("cannot update {name}"))
    }
}

fn explore(options: &Options, bench: &mut Bench<'_>, search: &mut Search) -> Result<Report> {
    let first = bench.run(Allotments::new())?;
    if let Some(result) = &first.error {
        bail!("{} fails as it stands: {}", options.workflow, output::printable(result));
    }
    let mut space = Space::new(options, &first)?;
    let (before, mut tried) = (space.judge(&first), Vec::<Tried>::new());
    let (bar, mut samples) = (progress(options.samples.into(), "samples"), Vec::<Sample>::new());
    interruption::catch()?;
    loop {
        let advice = search.ask(options, &space, &samples)?;
        if let Some(best) = advice.best.as_ref().filter(|best| best.is_feasible) {
            let (percent, ms) = (100.0 * best.cost / before.cost, best.latency_ms);
            bar.set_message(format!("best so far: {percent:.0}% of the cost, in {ms:.0} ms"));
        }
        let left = usize::from(options.samples) - samples.len();
        if left == 0 || interruption::status().is_some() {
            bar.finish_and_clear();
            return Report::new(options, before, tried, advice);
        }
        for point in
            advice.batch.into_iter().take(left).take_while(|_| interruption::status().is_none())
        {
            let results = bench.run(space.allotments(&point))?;
            tried.push(space.judge(&results));
            samples.push(space.learn(point, &results));
            bar.inc(1);
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let draft = options.html.as_deref().map(Draft::new).transpose()?;
    let (inputs, parallel) = (inputs::read(&options.input)?, usize::from(options.parallel));
    let enough = inputs.len().div_ceil(parallel).max(LEAST_ROUNDS);
    let rounds = options.rounds.map_or(enough, |it| it.get().into());
    let actions =
        Collection { client: options.target.connect()?.without_timeout(), noun: "action" };
    let found = actions.client.get(&format!("{}?code=false", actions.path(&options.workflow)));
    found.with_context(|| format!("cannot find {}", options.workflow))?;
    let mut search = Search::start(&python(options.python.as_deref()))?;
    eprintln!(
        "This really invokes {}, up to {} times, with whatever side effects it has. \
         A stage that is given too little may fail part-way.",
        options.workflow,
        (usize::from(options.samples) + 1) * (rounds + 1) * parallel
    );
    let plan = Plan { allotments: Allotments::new(), inputs, parallel, rounds };
    let mut bench = Bench { actions, workflow: &options.workflow, plan };
    let mut report = explore(options, &mut bench, &mut search)?;
    let is_whole = interruption::status().is_none();
    let mut applied = Ok(());
    if options.apply && report.meets_target && is_whole {
        applied = report.best.stages.iter().try_for_each(|(name, it)| bench.apply(name, *it));
        report.applied = applied.is_ok();
    }
    draft.map(|it| it.keep_text(&report.page())).transpose()?;
    output::either(options.json, &report, || report.lines())?;
    ensure!(is_whole, "it was interrupted, and nothing was changed");
    ensure!(
        report.meets_target,
        "no setting that was tried keeps within {} ms; the quickest is shown",
        options.slo_ms
    );
    applied
}
