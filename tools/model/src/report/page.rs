//! A study as an HTML page.

use indexmap::IndexSet;
use manx_report::{Estimate, Page, Series};

use super::{estimate, label, remarks, summary};
use crate::figures::Figures;
use crate::server::PARTS;
use crate::study::{Outcome, Study};

fn figure_table<'a>(
    rows: impl Iterator<Item = (String, &'a Figures<Estimate>)> + Clone,
) -> Vec<Vec<String>> {
    let names: IndexSet<&str> =
        rows.clone().flat_map(|(_, figures)| figures.keys().copied()).collect();
    let headings = [""].iter().chain(&names).map(|name| name.replace('_', " ")).collect();
    let row = |(name, figures): (String, &Figures<Estimate>)| {
        let cells =
            names.iter().map(|name| figures.get(name).copied().map(estimate).unwrap_or_default());
        [name].into_iter().chain(cells).collect()
    };
    [headings].into_iter().chain(rows.map(row)).collect()
}

/// With a sweep, p99 at each of its points. Otherwise each variant's percentiles.
fn plot_latency(page: &mut Page, study: &Study) {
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
        page.heading("Latency by percentile");
        return page.lines(&names, "", "µs", &Vec::from_iter(study.cases.iter().map(series)));
    }
    let variants: IndexSet<_> = study.cases.iter().map(|case| &case.variant).collect();
    let series = |&name: &&String| {
        let own = study.cases.iter().filter(|case| case.variant == *name);
        Series { name: name.clone(), values: own.map(|case| stable(case, "p99")).collect() }
    };
    let axis = Vec::from_iter(study.cases[0].point.keys().cloned()).join(", ");
    page.heading("p99 latency");
    page.lines(&Vec::from_iter(points), &axis, "µs", &Vec::from_iter(variants.iter().map(series)));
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
    let mut page = Page::new(title);
    page.paragraph("Every figure here is simulated by manx model. None was measured on hardware.");
    page.table(&summary(study));
    remarks(study).iter().for_each(|remark| page.paragraph(remark));
    plot_latency(&mut page, study);
    page.heading("Where the mean request's time goes");
    page.stacks(&PARTS, "µs", &bars);
    page.heading("All figures");
    page.details("Each service's latency, in µs", &figure_table(services));
    let by_case = |pick: fn(&Outcome) -> &Figures<Estimate>| {
        figure_table(cases().map(|case| (label(case), pick(case))))
    };
    page.details("Breakdown, in µs", &by_case(|case| &case.results.breakdown_us));
    page.details("The server", &by_case(|case| &case.results.server));
    page.details("Hit rates", &by_case(|case| &case.results.hit_rates));
    page.finish()
}
