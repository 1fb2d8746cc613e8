//! Tables and paragraphs of text, and the agent's status in that form.

use std::fmt::Display;

use indicatif::HumanBytes;
use manx_agent::daemon::DryRun;
use manx_protocol::messages::guard::{GuardStatus, RestraintStatus};
use manx_protocol::messages::{CoreStatus, LendingStatus, Role, Status, WorkloadStatus};
use manx_types::{CoreId, CoreSet};

const BAR_WIDTH: usize = 20;
pub(super) const NOTHING: &str = "-";

fn role_name(role: Role) -> &'static str {
    match role {
        Role::Primary => "primary",
        Role::Buffer => "buffer",
        Role::Harvest => "harvest",
        Role::Housekeeping => "housekeeping",
        Role::Free => "free",
    }
}

/// The header, and then the rows.
pub(super) fn headed(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    [header.iter().map(ToString::to_string).collect()].into_iter().chain(rows).collect()
}

/// Pads each column to its widest cell.
pub(super) fn align(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Vec<String> {
    let rows = headed(header, rows);
    let width = |column: usize| {
        rows.iter().filter_map(|row: &Vec<String>| Some(row.get(column)?.chars().count())).max()
    };
    let widths: Vec<_> = (0..header.len()).filter_map(width).collect();
    let pad = |(cell, &width): (&String, &usize)| format!("{cell:<width$}");
    let line = |row: &Vec<String>| row.iter().zip(&widths).map(pad).collect::<Vec<_>>().join("  ");
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}

/// With no rows, there is no header either.
pub(super) fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Vec<String> {
    let lines = align(header, rows);
    if lines.len() == 1 { Vec::new() } else { lines }
}

/// Joins the parts that are not empty, with a blank line between them.
pub(super) fn paragraphs(parts: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(&String::new())
}

pub(super) fn notes(texts: impl IntoIterator<Item = impl Display>) -> Vec<String> {
    texts.into_iter().map(|text| format!("note: {text}")).collect()
}

pub(super) fn or_nothing(text: String) -> String {
    if text.is_empty() { NOTHING.into() } else { text }
}

fn micros(us: Option<f64>) -> String {
    us.map_or(NOTHING.into(), |us| format!("{us:.0} µs"))
}

/// What the guard is doing for a Primary.
fn guard_cell(lending: &LendingStatus, guard: &GuardStatus) -> String {
    let cores = match lending.guard_level {
        0 => None,
        _ if lending.is_paused => Some("lending paused".into()),
        level => Some(format!("step {level}")),
    };
    let others = guard.pressures.iter().filter(|it| it.step > 0);
    let others = others.filter(|it| !["cpu", "cache"].contains(&it.resource.as_str()));
    let others =
        others.map(|it| format!("{} step {}", it.disk.as_ref().unwrap_or(&it.resource), it.step));
    let missed = guard.missed_target().map(|_| "over target".into());
    let parts = Vec::from_iter(missed.into_iter().chain(cores).chain(others));
    if parts.is_empty() { "relaxed".into() } else { parts.join(", ") }
}

/// What the guard is doing to Harvest work.
fn restraint_cell(restraint: &RestraintStatus) -> String {
    let disks = restraint.disk_caps.iter().map(|(disk, &cap)| (disk.as_str(), cap));
    let caps = disks.chain(restraint.network_cap.map(|cap| ("network", cap)));
    let caps = caps.map(|(name, cap)| format!("{name} {}/s", HumanBytes(cap)));
    let states = [
        (restraint.is_paused, "paused"),
        (restraint.is_frozen, "frozen"),
        (restraint.is_lent_less, "lent less"),
        (restraint.is_losing_cache, "losing page cache"),
    ];
    let states = states.into_iter().filter(|(is_so, _)| *is_so).map(|(_, text)| text.to_owned());
    let memory = restraint.memory_limit.map(|limit| format!("memory {}", HumanBytes(limit)));
    or_nothing(Vec::from_iter(states.chain(caps).chain(memory)).join(", "))
}

fn workload_row(workload: &WorkloadStatus) -> Vec<String> {
    let size = match workload.vcpus {
        0 => workload.threads.to_string(),
        vcpus => format!("{} ({vcpus} vCPU)", workload.threads),
    };
    let cpu = format!("{:.0}%", workload.cpu_percent);
    let role = role_name(workload.role).into();
    let cores = match workload.emulator_cores {
        emulator if emulator.is_empty() => workload.cores.to_string(),
        emulator => format!("{} (emulator {emulator})", workload.cores),
    };
    let mut row = vec![workload.name.clone(), role, size, cores, cpu];
    if let Some((lending, guard)) = workload.lending.as_ref().zip(workload.guard.as_ref()) {
        let threshold = micros(Some(lending.idle_threshold_us.into()));
        let buffer = or_nothing(lending.buffer.to_string());
        row.extend([buffer, threshold, micros(lending.delay_us), guard_cell(lending, guard)]);
    } else if let Some(restraint) = &workload.restraint {
        row.extend([NOTHING.into(), NOTHING.into(), NOTHING.into(), restraint_cell(restraint)]);
    }
    row
}

fn headline(status: &Status) -> String {
    let with_role = |role| {
        let matching = status.cores.iter().filter(|core| core.role == role);
        let cores: CoreSet = matching.map(|core| CoreId(core.core)).collect();
        (!cores.is_empty()).then(|| format!("{} {cores}", role_name(role)))
    };
    let roles = [Role::Primary, Role::Buffer, Role::Harvest, Role::Free, Role::Housekeeping];
    let cores: Vec<_> = roles.into_iter().filter_map(with_role).collect();
    format!("Lending in the {} tier. Cores: {}.", status.tier, cores.join("; "))
}

pub fn summary(status: &Status) -> Vec<String> {
    let header =
        ["NAME", "ROLE", "THREADS", "CORES", "CPU", "BUFFER", "THRESHOLD", "DELAY", "GUARD"];
    let absent = status.absent.iter().map(|name| format!("nothing matches {name} at present"));
    paragraphs([
        vec![headline(status)],
        table(&header, status.workloads.iter().map(workload_row)),
        status.cache.as_ref().map(super::tiles::classes).unwrap_or_default(),
        status.warnings.iter().map(|text| format!("warning: {text}")).collect(),
        notes(status.notes.iter().cloned().chain(absent)),
    ])
}

pub fn dry_run(dry_run: &DryRun) -> Vec<String> {
    let heading =
        if dry_run.changes.is_empty() { "Nothing would change." } else { "The agent would:" };
    let changes = dry_run.changes.iter().map(|change| format!("  {change}"));
    paragraphs([summary(&dry_run.status), [heading.into()].into_iter().chain(changes).collect()])
}

fn core_row(core: &CoreStatus) -> Vec<String> {
    let symbol = |cell: usize| {
        let percent = (cell as f64 + 0.5) * 100.0 / BAR_WIDTH as f64;
        match percent - core.primary_percent {
            ..0.0 => '#',
            beyond if beyond < core.harvest_percent => '+',
            beyond if beyond < core.harvest_percent + core.other_percent => 'o',
            _ => '.',
        }
    };
    let mut row = vec![
        core.core.to_string(),
        core.node.to_string(),
        role_name(core.role).into(),
        or_nothing(core.owners.join(",")),
        core.running.clone(),
        (0..BAR_WIDTH).map(symbol).collect(),
        format!("{:.0}%", core.primary_percent),
        format!("{:.0}%", core.harvest_percent),
        format!("{:.0}%", core.other_percent),
    ];
    if let Some(module) = &core.module {
        row.extend([module.loans.to_string(), micros(module.reclaim_p99_us)]);
    }
    row
}

pub fn cores(status: &Status) -> Vec<String> {
    let mut header = vec![
        "CORE",
        "NODE",
        "ROLE",
        "OWNER",
        "RUNNING",
        "#PRI +HARV oOTHER",
        "PRI",
        "HARV",
        "OTHER",
    ];
    if status.cores.iter().any(|core| core.module.is_some()) {
        header.extend(["LOANS", "RECLAIM P99"]);
    }
    align(&header, status.cores.iter().map(core_row))
}
