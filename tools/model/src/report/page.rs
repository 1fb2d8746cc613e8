//! One self-contained page, with no script.

use indexmap::IndexSet;

use super::plots::{self, Series, escaped};
use super::{estimate, label, remarks, summary};
use crate::figures::{Estimate, Figures};
use crate::server::PARTS;
use crate::study::{Outcome, Study};

const STYLE: &str = include_str!("style.css");

fn table(rows: &[Vec<String>]) -> String {
    let row = |(index, cells): (usize, &Vec<String>)| {
        let tag = if index == 0 { "th" } else { "td" };
        let cells =
            String::from_iter(cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escaped(cell))));
        format!("<tr>{cells}</tr>\n")
    };
    format!(
        "<div class=\"wide\"><table>\n{}</table></div>",
        String::from_iter(rows.iter().enumerate().map(row))
    )
}

/// A page in the making. All that it is given is text.
#[derive(Debug)]
pub struct Page(String);

impl Page {
    pub fn new(title: &str) -> Self {
        let title = escaped(title);
        Self(format!(
            "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>{title}</title><style>\n{STYLE}</style>\n<h1>{title}</h1>\n"
        ))
    }

    pub fn heading(&mut self, text: &str) {
        self.0 += &format!("<h2>{}</h2>\n", escaped(text));
    }

    pub fn paragraph(&mut self, text: &str) {
        self.0 += &format!("<p>{}</p>\n", escaped(text));
    }

    /// The first row has the headings.
    pub fn table(&mut self, rows: &[Vec<String>]) {
        self.0 += &table(rows);
    }

    /// `points` are labels along the axis, each with its value.
    pub fn curve(&mut self, axis: &str, (name, unit): (&str, &str), points: Vec<(String, f64)>) {
        let point = |(tick, mean)| (tick, Some(Estimate { mean, ci95: None }));
        let (ticks, values): (Vec<_>, _) = points.into_iter().map(point).unzip();
        self.0 += &plots::lines(&ticks, axis, unit, &[Series { name: name.into(), values }]);
    }

    /// Each series has a value for each tick. The scale is logarithmic, so zeros are left out.
    pub fn curves(
        &mut self,
        (axis, unit): (&str, &str),
        ticks: &[String],
        all: Vec<(&str, Vec<f64>)>,
    ) {
        let point = |mean: f64| (mean > 0.0).then_some(Estimate { mean, ci95: None });
        let series = |(name, values): (&str, Vec<f64>)| Series {
            name: name.into(),
            values: values.into_iter().map(point).collect(),
        };
        let all = Vec::from_iter(all.into_iter().map(series));
        if all.iter().any(|it| it.values.iter().any(Option::is_some)) {
            self.0 += &plots::lines(ticks, axis, unit, &all);
        }
    }

    /// A bar for each row, with a piece for each part.
    pub fn stacks(&mut self, parts: &[&str], unit: &str, rows: &[(String, Vec<f64>)]) {
        self.0 += &plots::stacks(parts, unit, rows);
    }

    pub fn finish(self) -> String {
        self.0 + "\n</html>\n"
    }
}

fn details<'a>(
    title: &str,
    rows: impl Iterator<Item = (String, &'a Figures<Estimate>)> + Clone,
) -> String {
    let names: IndexSet<&str> =
        rows.clone().flat_map(|(_, figures)| figures.keys().copied()).collect();
    let headings = [""].iter().chain(&names).map(|name| name.replace('_', " ")).collect();
    let row = |(name, figures): (String, &Figures<Estimate>)| {
        let cells =
            names.iter().map(|name| figures.get(name).copied().map(estimate).unwrap_or_default());
        [name].into_iter().chain(cells).collect()
    };
    let rows = Vec::from_iter([headings].into_iter().chain(rows.map(row)));
    format!("<details><summary>{title}</summary>{}</details>", table(&rows))
}

/// With a sweep, p99 at each of its points. Otherwise each variant's percentiles.
fn latency(study: &Study) -> (&'static str, String) {
    let point = |case: &Outcome| Vec::from_iter(case.point.values().cloned()).join(", ");
    let points: IndexSet<_> = study.cases.iter().map(point).collect();
    let stable = |case: &Outcome, figure: &str| {
        case.results.unstable.is_none().then(|| case.results.latency_us[figure])
    };
    if points.len() == 1 {
        let names = Vec::from_iter(
            study.cases[0].results.latency_us.keys().skip(1).map(ToString::to_string),
        );
        let series = |case: &Outcome| Series {
            name: label(case),
            values: names.iter().map(|name| stable(case, name)).collect(),
        };
        return (
            "Latency by percentile",
            plots::lines(&names, "", "µs", &Vec::from_iter(study.cases.iter().map(series))),
        );
    }
    let variants: IndexSet<_> = study.cases.iter().map(|case| &case.variant).collect();
    let series = |&name: &&String| {
        let own = study.cases.iter().filter(|case| case.variant == *name);
        Series { name: name.clone(), values: own.map(|case| stable(case, "p99")).collect() }
    };
    let axis = Vec::from_iter(study.cases[0].point.keys().cloned()).join(", ");
    (
        "p99 latency",
        plots::lines(
            &Vec::from_iter(points),
            &axis,
            "µs",
            &Vec::from_iter(variants.iter().map(series)),
        ),
    )
}

pub fn page(title: &str, study: &Study) -> String {
    let cases = || study.cases.iter();
    let parts = |case: &Outcome| {
        (label(case), PARTS.map(|part| case.results.breakdown_us[part].mean).into())
    };
    let bars = Vec::from_iter(cases().filter(|case| case.results.unstable.is_none()).map(parts));
    let services = cases().flat_map(|case| {
        case.results
            .services
            .iter()
            .map(move |(name, latency)| (format!("{}: {name}", label(case)), latency))
    });
    let (heading, latency) = latency(study);
    let sections = [
        table(&summary(study)),
        remarks(study).iter().map(|remark| format!("<p>{}</p>", escaped(remark))).collect(),
        format!("<h2>{heading}</h2>{latency}"),
        format!(
            "<h2>Where the mean request's time goes</h2>{}",
            plots::stacks(&PARTS, "µs", &bars)
        ),
        "<h2>All figures</h2>".into(),
        details("Each service's latency, in µs", services),
        details("Breakdown, in µs", cases().map(|case| (label(case), &case.results.breakdown_us))),
        details("The server", cases().map(|case| (label(case), &case.results.server))),
        details("Hit rates", cases().map(|case| (label(case), &case.results.hit_rates))),
    ];
    let mut page = Page::new(title);
    page.0 += "<p>Every figure here is simulated by <code>manx model</code>. None was measured on hardware.</p>\n";
    page.0 += &sections.join("\n");
    page.finish()
}
