//! Lays boosts out as text.

use manx_protocol::messages::boost::{BoostStatus, Sensor, ShareSource};

use crate::commands::tables::{NOTHING, notes, paragraphs, table};

fn span(seconds: f64) -> String {
    match seconds.abs() {
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

fn summary(status: &BoostStatus) -> Vec<String> {
    let draw = status.draw.map_or("The server's draw is unknown".into(), |(watts, sensor)| {
        let source = match sensor {
            Sensor::Fed => "as reported",
            Sensor::Bmc => "by its BMC",
            Sensor::Rapl => "by RAPL and the margin",
        };
        format!("The server draws {watts:.0} W, {source}")
    });
    let share = status.share.map_or("it has no share yet".into(), |(watts, basis)| {
        let source = match basis {
            ShareSource::Configured => "as configured",
            ShareSource::Coordinator => "from the coordinator",
            ShareSource::Safe => "for want of a coordinator",
        };
        format!("its share is {watts} W, {source}")
    });
    let mut lines = vec![
        format!("Cores sustain {}, and boosts reach {}.", status.sustained_khz, status.max_khz),
        format!("{draw}, and {share}."),
    ];
    let extra = status.extra_watts;
    lines.extend((extra > 0.0).then(|| format!("Exploring has added {extra:.0} W.")));
    lines.extend(status.rack.iter().filter_map(|rack| {
        let (name, coordinator) = (&rack.name, rack.coordinator.as_ref()?);
        Some(format!("{coordinator} coordinates {} servers in rack {name}.", rack.servers))
    }));
    lines.extend(status.lifetime.iter().map(|it| {
        let (weekly, renewal) = (span(it.weekly_seconds), span(it.renews_in_seconds));
        format!("A core may be boosted for {weekly} a week, and the next week begins in {renewal}.")
    }));
    lines
}

pub fn lines(status: &BoostStatus) -> Vec<String> {
    let requests = status.requests.iter().map(|request| {
        let (ask, lapse) = (&request.ask, request.lapses_in_seconds.map_or(NOTHING.into(), span));
        vec![ask.label().into(), ask.workload.clone(), lapse, ask.trigger()]
    });
    let grants = status.grants.iter().map(|it| {
        vec![it.workload.clone(), it.request.clone(), it.khz.to_string(), it.cores.to_string()]
    });
    let refusals = status.refusals.iter().map(|it| {
        let when = it.ended_seconds_ago.map_or("now".into(), |ago| format!("{} ago", span(ago)));
        vec![it.workload.clone(), it.request.clone(), when, it.why.clone()]
    });
    let signals = status.signals.iter();
    let signals =
        signals.map(|it| vec![it.workload.clone(), span(it.in_seconds), it.reason.to_string()]);
    let budgets = status.lifetime.iter().flat_map(|lifetime| &lifetime.budgets);
    let budgets = budgets
        .map(|it| vec![it.cores.to_string(), span(it.left_seconds), span(it.reserved_seconds)]);
    paragraphs([
        summary(status),
        table(&["REQUEST", "WORKLOAD", "LAPSES IN", "WHEN"], requests),
        table(&["GRANTED", "REQUEST", "FREQUENCY", "CORES"], grants),
        table(&["REFUSED", "REQUEST", "WHEN", "BECAUSE"], refusals),
        table(&["SCALE OUT", "SHORT IN", "BECAUSE"], signals),
        table(&["CORES", "BUDGET LEFT", "RESERVED"], budgets),
        notes(&status.notes),
    ])
}
