//! The report's two kinds of plot, as SVG.

use crate::estimate::Estimate;
use crate::text::number;

const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 340.0;
const MARGIN: f64 = 70.0;
const BAR: f64 = 26.0;
const LETTER: f64 = 7.0;
const MAX_TICKS: usize = 12;
const COLOURS: [&str; 12] = [
    "#4269d0", "#efb118", "#ff725c", "#3ca951", "#a463f2", "#9c6b4e", "#6cc5b0", "#ff8ab7",
    "#97bbf5", "#9498a0", "#b3102e", "#16555c",
];

pub struct Series {
    pub name: String,
    /// An unstable case has none.
    pub values: Vec<Option<Estimate>>,
}

pub(super) fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn colour(index: usize) -> &'static str {
    COLOURS[index % COLOURS.len()]
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#, escaped(words))
}

fn figure<'a>(
    height: f64,
    shapes: &[String],
    legend: impl Iterator<Item = (usize, &'a str)>,
) -> String {
    let key = |(index, name)| {
        format!(r#"<span><i style="background:{}"></i>{}</span>"#, colour(index), escaped(name))
    };
    let (shapes, legend) = (shapes.join("\n"), String::from_iter(legend.map(key)));
    format!(
        r#"<figure><svg viewBox="0 0 {WIDTH} {height}" role="img">{shapes}</svg><figcaption>{legend}</figcaption></figure>"#
    )
}

/// On a logarithmic scale, with confidence intervals.
pub(super) fn lines(ticks: &[String], axis: &str, unit: &str, all: &[Series]) -> String {
    let means = || {
        all.iter()
            .flat_map(|series| series.values.iter().flatten())
            .map(|value| value.mean.max(1e-3))
    };
    let (Some(least), Some(most)) = (means().reduce(f64::min), means().reduce(f64::max)) else {
        return "<p>No case is stable.</p>".into();
    };
    let (low, high, floor) = (least / 1.15, most * 1.15, HEIGHT - 45.0);
    let x = |index: usize| MARGIN + (index as f64 + 0.5) * (WIDTH - MARGIN) / ticks.len() as f64;
    let y = |value: f64| {
        floor - (floor - 10.0) * (value.clamp(low, high) / low).ln() / (high / low).ln()
    };
    let digits: &[f64] = if high / low > 8.0 {
        &[1.0, 2.0, 5.0]
    } else {
        &[1.0, 1.2, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0]
    };
    let marks =
        (-3..15).flat_map(|power| digits.iter().map(move |digit| digit * 10_f64.powi(power)));
    let mut shapes = vec![text((WIDTH + MARGIN) / 2.0, HEIGHT - 4.0, "middle", axis)];
    for mark in marks.filter(|mark| (low..=high).contains(mark)) {
        shapes.push(format!(r#"<path class="grid" d="M{MARGIN} {:.1}H{WIDTH}"/>"#, y(mark)));
        shapes.push(text(MARGIN - 6.0, y(mark) + 4.0, "end", &format!("{} {unit}", number(mark))));
    }
    let shown = ticks.iter().enumerate().step_by(ticks.len().div_ceil(MAX_TICKS));
    shapes.extend(shown.map(|(index, tick)| text(x(index), floor + 18.0, "middle", tick)));
    for (order, Series { name, values }) in all.iter().enumerate() {
        let (mut line, mut pen, colour) = (String::new(), 'M', colour(order));
        for (index, value) in values.iter().enumerate() {
            let stroke = std::mem::replace(&mut pen, if value.is_some() { 'L' } else { 'M' });
            let Some(Estimate { mean, ci95 }) = *value else { continue };
            let (x, half, tip) = (
                x(index),
                ci95.unwrap_or(0.0),
                escaped(&format!("{name}: {} {unit}", number(mean))),
            );
            line += &format!("{stroke}{x:.1} {:.1}", y(mean));
            shapes.push(format!(
                r#"<path stroke="{colour}" opacity="0.4" d="M{x:.1} {:.1}V{:.1}"/>"#,
                y(mean - half),
                y(mean + half)
            ));
            shapes.push(format!(r#"<circle cx="{x:.1}" cy="{:.1}" r="3.5" fill="{colour}"><title>{tip}</title></circle>"#, y(mean)));
        }
        shapes.push(format!(r#"<path stroke="{colour}" d="{line}"/>"#));
    }
    figure(HEIGHT, &shapes, all.iter().map(|series| series.name.as_str()).enumerate())
}

/// A bar for each row, with a piece for each part.
pub(super) fn stacks(parts: &[&str], unit: &str, rows: &[(String, Vec<f64>)]) -> String {
    let longest = rows.iter().map(|(_, values)| values.iter().sum()).fold(1e-9, f64::max);
    let left = rows
        .iter()
        .map(|(name, _)| name.len() as f64 * LETTER)
        .fold(0.0, f64::max)
        .min(WIDTH / 2.0)
        + 10.0;
    let (scale, mut shapes) = ((WIDTH - left - MARGIN) / longest, Vec::new());
    for (row, (name, values)) in rows.iter().enumerate() {
        let (mut x, y) = (left, row as f64 * BAR);
        shapes.push(text(left - 6.0, y + 15.0, "end", name));
        for (part, &value) in values.iter().enumerate().filter(|(_, value)| **value > 0.0) {
            let (width, fill, tip) =
                (value * scale, colour(part), format!("{}: {} {unit}", parts[part], number(value)));
            shapes.push(format!(r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="20" fill="{fill}"><title>{tip}</title></rect>"#));
            x += width;
        }
        shapes.push(text(
            x + 6.0,
            y + 15.0,
            "start",
            &format!("{} {unit}", number(values.iter().sum())),
        ));
    }
    let used = parts
        .iter()
        .copied()
        .enumerate()
        .filter(|(part, _)| rows.iter().any(|(_, values)| values[*part] > 0.0));
    figure(rows.len() as f64 * BAR, &shapes, used)
}
