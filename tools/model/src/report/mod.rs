//! A study as text, or as one HTML page.

mod page;

use manx_report::{Estimate, aligned, number};

pub use self::page::page;
use crate::reproduce::Row;
use crate::study::{Outcome, Study};

type Pick = fn(&Outcome) -> Option<Estimate>;

/// A column is left out if no case has it.
const COLUMNS: [(&str, Pick); 8] = [
    ("mean µs", |case| case.results.latency_us.get("mean").copied()),
    ("p50 µs", |case| case.results.latency_us.get("p50").copied()),
    ("p99 µs", |case| case.results.latency_us.get("p99").copied()),
    ("requests/s", |case| case.results.server.get("requests_per_second").copied()),
    ("capacity/s", |case| case.capacity),
    ("service cores", |case| case.results.server.get("service_cores").copied()),
    ("batch GIPS", |case| case.results.server.get("batch_gips").copied()),
    ("watts", |case| case.results.server.get("watts").copied()),
];

fn estimate(Estimate { mean, ci95 }: Estimate) -> String {
    match ci95.filter(|_| mean > 0.0) {
        Some(half) => format!("{} ±{:.0}%", number(mean), 100.0 * half / mean),
        None => number(mean),
    }
}

fn label(case: &Outcome) -> String {
    let point = case.point.iter().map(|(key, value)| format!(" {key}={value}"));
    [case.variant.clone()].into_iter().chain(point).collect()
}

/// The headings, and then a row for each case.
fn summary(study: &Study) -> Vec<Vec<String>> {
    let used =
        || COLUMNS.iter().filter(|(_, pick)| study.cases.iter().any(|case| pick(case).is_some()));
    let headings =
        ["simulated"].into_iter().chain(used().map(|(heading, _)| *heading)).map(String::from);
    let row = |case: &Outcome| {
        let name = label(case) + if case.results.unstable.is_some() { " (unstable)" } else { "" };
        [name]
            .into_iter()
            .chain(used().map(|(_, pick)| pick(case).map(estimate).unwrap_or_default()))
            .collect()
    };
    [headings.collect()].into_iter().chain(study.cases.iter().map(row)).collect()
}

fn remarks(study: &Study) -> Vec<String> {
    let seeds = study.cases.first().map_or(0, |case| case.seeds);
    let spread = (seeds > 1)
        .then(|| format!("Figures are means over {seeds} seeds, ± the 95% confidence interval."));
    let unstable = study.cases.iter().filter_map(|case| {
        Some(format!(
            "{} is unstable: {}. Its latency has no limit.",
            label(case),
            case.results.unstable?
        ))
    });
    spread.into_iter().chain(unstable).collect()
}

pub fn table(study: &Study) -> Vec<String> {
    let remarks = remarks(study);
    let gap = (!remarks.is_empty()).then(String::new);
    aligned(&summary(study), 1).into_iter().chain(gap).chain(remarks).collect()
}

pub fn comparison(rows: &[Row]) -> Vec<String> {
    let cells = |row: &Row| {
        let verdict = match (row.same_direction, row.within_2x) {
            (false, _) => "no gain",
            (_, false) => "beyond 2x",
            _ => "",
        };
        let model = format!("{}{:.2}x", if row.unstable { ">" } else { "" }, row.model);
        vec![
            row.system.into(),
            row.metric.clone(),
            format!("{:.2}x", row.paper),
            model,
            verdict.into(),
        ]
    };
    let headings = ["system", "improvement", "paper", "simulated", ""].map(String::from).into();
    let close = rows.iter().filter(|row| row.same_direction && row.within_2x).count();
    let total = format!(
        "{close} of {} rows gain, and are within a factor of two. \
         tools/model/docs/results.md explains the rest.",
        rows.len()
    );
    let table = aligned(&Vec::from_iter([headings].into_iter().chain(rows.iter().map(cells))), 2);
    table.into_iter().chain([String::new(), total]).collect()
}
