//! Makes a trace's calls on a live server, each at its time whatever has become of the others.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use faas_types::pairs::Pairs;
use manx_model::arrivals::Trace;
use serde::Deserialize;
use ureq::http::Method;

use super::Options;
use super::stand_ins::{MAX_SECONDS, StandIns};
use super::summary::{Outcome, Summary};
use crate::client::{Client, output};
use crate::commands::draft::Draft;
use crate::commands::entity::Collection;
use crate::commands::progress;
use crate::interruption;

/// Each has a thread and a connection. A call that is due beyond them is not sent.
const MAX_IN_FLIGHT: usize = 512;
const SIGNAL_POLL: Duration = Duration::from_millis(50);
const MAX_LENGTH: Duration = Duration::from_secs(366 * 86_400);
/// Its multiples spread functions evenly through a minute.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct Arrival {
    /// From the start of the replay.
    due: Duration,
    function: usize,
    lasts: Duration,
}

#[derive(Deserialize)]
struct Record {
    annotations: Pairs,
}

/// All functions' calls, in order.
fn arrivals(trace: &Trace, speed: f64) -> impl Iterator<Item = Arrival> + '_ {
    let each = trace.functions.iter().enumerate();
    let mut each =
        Vec::from_iter(each.map(|(index, it)| it.times((index as f64 * GOLDEN_RATIO).fract())));
    let mut next_of = move |function: usize| {
        let (at, seconds) = each[function].next()?;
        let [due, lasts] =
            [at / speed, (seconds / speed).min(MAX_SECONDS)].map(Duration::from_secs_f64);
        Some(Reverse(Arrival { due, function, lasts }))
    };
    let mut heads = BinaryHeap::from_iter((0..trace.functions.len()).filter_map(&mut next_of));
    std::iter::from_fn(move || {
        let Reverse(arrival) = heads.pop()?;
        heads.extend(next_of(arrival.function));
        Some(arrival)
    })
}

fn invoke(client: &Client, path: &str, body: &str) -> Outcome {
    let reply = match client.send(Method::POST, &format!("{path}?blocking=true"), body) {
        Ok(reply) => reply,
        Err(error) => return Outcome::Failed(error.to_string()),
    };
    match reply.status {
        200 => match reply.parse::<Record>() {
            Ok(record) if record.annotations.raw("initTime").is_some() => Outcome::Cold,
            Ok(_) => Outcome::Warm,
            Err(error) => Outcome::Failed(error.to_string()),
        },
        429 => Outcome::Refused,
        202 => Outcome::Failed("it was still running after a minute".into()),
        _ => Outcome::Failed(reply.checked().err().map(|it| it.to_string()).unwrap_or_default()),
    }
}

/// False if a signal came first.
fn wait_until(moment: Instant) -> bool {
    while let (None, Some(left)) =
        (interruption::status(), moment.checked_duration_since(Instant::now()))
    {
        std::thread::sleep(left.min(SIGNAL_POLL));
    }
    interruption::status().is_none()
}

fn drive(trace: &Trace, speed: f64, call: impl Fn(Arrival) -> Outcome + Sync) -> Summary {
    let summary = Mutex::new(Summary::new(trace.seconds / speed));
    let lock = || summary.lock().expect("nothing panics under it");
    let bar = progress(trace.functions.iter().map(|it| it.total()).sum(), "calls");
    let (sender, due) = mpsc::channel::<Arrival>();
    let (due, in_flight, began) = (Mutex::new(due), AtomicUsize::new(0), Instant::now());
    let work = || {
        let next = || due.lock().ok()?.recv().ok();
        while let Some(arrival) = next() {
            let late = began.elapsed().saturating_sub(arrival.due);
            let outcome = call(arrival);
            // From when it was due, so that a slow sender cannot hide a slow server.
            lock().add(arrival.due, outcome, late, began.elapsed().saturating_sub(arrival.due));
            in_flight.fetch_sub(1, Ordering::Relaxed);
            bar.inc(1);
        }
    };
    std::thread::scope(|scope| {
        let (sender, mut threads) = (sender, 0);
        for arrival in arrivals(trace, speed).take_while(|it| wait_until(began + it.due)) {
            let busy = in_flight.load(Ordering::Relaxed);
            if busy == threads && threads < MAX_IN_FLIGHT {
                threads +=
                    usize::from(std::thread::Builder::new().spawn_scoped(scope, work).is_ok());
            }
            if busy < threads {
                in_flight.fetch_add(1, Ordering::Relaxed);
                let _ = sender.send(arrival);
            } else {
                lock().add(arrival.due, Outcome::Unsent, Duration::ZERO, Duration::ZERO);
                bar.inc(1);
            }
        }
    });
    bar.finish_and_clear();
    summary.into_inner().expect("nothing panics under it")
}

pub(super) fn run(options: &Options, trace: &Trace, draft: Option<Draft>) -> Result<()> {
    ensure!(
        trace.seconds / options.speed < MAX_LENGTH.as_secs_f64(),
        "at that speed it would take over a year"
    );
    let actions = Collection { client: options.target.connect()?, noun: "action" };
    let client = &actions.client;
    interruption::catch()?;
    let summary = if let Some(name) = &options.action {
        let path = actions.path(name);
        client.get(&format!("{path}?code=false")).with_context(|| format!("cannot find {name}"))?;
        drive(trace, options.speed, |_| invoke(client, &path, "{}"))
    } else {
        let stand_ins = StandIns::deploy(client, trace, options.memory_scale.unwrap_or(0.0))?;
        drive(trace, options.speed, |Arrival { function, lasts, .. }| {
            let body = format!(r#"{{"seconds":{}}}"#, lasts.as_secs_f64());
            invoke(client, &stand_ins.paths[function], &body)
        })
    };
    draft.map(|it| it.keep_text(&summary.page())).transpose()?;
    let totals = summary.totals();
    output::either(options.json, &totals, || totals.lines())?;
    ensure!(
        interruption::status().is_none(),
        "it was interrupted, so these are the calls made until then"
    );
    Ok(())
}
