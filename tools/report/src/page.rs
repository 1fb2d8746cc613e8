//! One self-contained HTML page, with no script.

use crate::estimate::Estimate;
use crate::plots::{self, Series, escaped};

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

    /// A table that is folded away under its title.
    pub fn details(&mut self, title: &str, rows: &[Vec<String>]) {
        self.0 +=
            &format!("<details><summary>{}</summary>{}</details>", escaped(title), table(rows));
    }

    /// Each series has a value for each tick, which is drawn with its confidence interval.
    pub fn lines(&mut self, ticks: &[String], axis: &str, unit: &str, all: &[Series]) {
        self.0 += &plots::lines(ticks, axis, unit, all);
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
