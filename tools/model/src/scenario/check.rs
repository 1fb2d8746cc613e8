//! Refuses machines that cannot be built, and runs that would not fit in memory or in time.

use super::path;
use crate::settings::{Arrivals, CHUNKS, LINES_PER_KIB, MAX_WAYS, Partitioning, Settings};

const MAX_CORES: u32 = 16_384;
const MAX_FUNCTIONS: u64 = 4096;
const MAX_SERVICES: usize = 1024;
const MAX_SEEDS: u32 = 1000;
/// Each takes 8 bytes.
const MAX_ENTRIES: f64 = 64e6;
pub(super) const MAX_SECONDS: f64 = 1e6;

/// The first of `keys` that the user wrote is blamed.
#[derive(Debug)]
pub(super) struct Problem {
    pub(super) keys: Vec<String>,
    pub(super) message: String,
}

type Checked = Result<(), Problem>;

/// `keys` are separated by spaces.
pub(super) fn refuse(keys: &str, message: impl std::fmt::Display) -> Problem {
    let keys = Vec::from_iter(keys.split(' ').map(String::from));
    Problem { message: format!("`{}` {message}", keys[0]), keys }
}

fn need(holds: bool, keys: &str, message: impl std::fmt::Display) -> Checked {
    if holds { Ok(()) } else { Err(refuse(keys, message)) }
}

fn within(
    key: &str,
    value: impl Into<f64>,
    least: impl Into<f64>,
    most: impl Into<f64>,
) -> Checked {
    let (least, most) = (least.into(), most.into());
    need(
        (least..=most).contains(&value.into()),
        key,
        format_args!("must be from {least} to {most}"),
    )
}

/// Numbers are already known to be finite and not negative.
pub(super) fn check(settings: &Settings) -> Checked {
    ranges(settings)?;
    services(settings)?;
    structures(settings)?;
    queues(settings)
}

fn ranges(settings: &Settings) -> Checked {
    let Settings { run, load, machine, memory, network, harvest, tiles, power, .. } = settings;
    let flow = &settings.accelerators;
    within("run.requests", run.requests, 100, u32::MAX)?;
    within("run.seeds", run.seeds, 1, MAX_SEEDS)?;
    within("run.sampling", run.sampling, 1, 1024)?;
    within("machine.cores", machine.cores, 1, MAX_CORES)?;
    within("machine.ghz", machine.ghz, 0.01, 100)?;
    within("power.nominal_ghz", power.nominal_ghz, 0.01, 100)?;
    within("tiles.states", tiles.states, 1, 64)?;
    within("tiles.classes", tiles.classes, 1, 64)?;
    within("load.burst_sigma", load.burst_sigma, 0, 2)?;
    within("load.burst_ms", load.burst_ms, 0.001, 1e6)?;
    for (key, count) in [
        ("machine.issue_width", machine.issue_width),
        ("machine.rob_entries", machine.rob_entries),
        ("machine.predictor_kib", machine.predictor_kib),
        ("machine.l2.shared_by", machine.l2.shared_by),
        ("memory.controllers", memory.controllers),
        ("network.cores_per_node", network.cores_per_node),
        ("accelerators.elements", flow.elements),
        ("accelerators.queue_entries", flow.queue_entries),
        ("accelerators.dma_engines", flow.dma_engines),
    ] {
        within(key, count, 1, MAX_CORES)?;
    }
    for (key, share) in [
        ("run.warm_up", run.warm_up),
        ("machine.eviction_candidates", machine.eviction_candidates),
        ("harvest.region_share", harvest.region_share),
        ("power.leakage", power.leakage),
        ("power.tiled_leakage", power.tiled_leakage),
        ("power.low_voltage", power.low_voltage),
    ] {
        within(key, share, 0, 1)?;
    }
    for (accelerator, &speedup) in &flow.speedup {
        let key = format!("accelerators.speedup.{accelerator:?}").to_lowercase();
        need(speedup > 0.0, &key, "must be above 0")?;
    }
    for (key, rate) in [
        ("load.rate", load.rate),
        ("load.speed", load.speed),
        ("memory.gb_per_second", memory.gb_per_second),
        ("network.link_bytes", network.link_bytes),
        ("accelerators.dma_bytes", flow.dma_bytes),
        ("accelerators.entry_kib", flow.entry_kib),
        ("accelerators.load_gb_per_second", flow.load_gb_per_second),
    ] {
        need(rate > 0.0, key, "must be above 0")?;
    }
    let seconds = f64::from(run.requests) / load.rate;
    need(
        seconds <= MAX_SECONDS,
        "load.rate run.requests",
        "is so low that the run passes 11 days",
    )?;
    let has_source = load.arrivals != Arrivals::Recorded || load.file.is_some();
    need(has_source, "load.arrivals", "is `recorded`, which needs `load.file`")?;
    within("harvest.job.private_copies", harvest.job.private_copies, 1, 4096)?;
    within("harvest.job.skew", harvest.job.skew, 1, 8)
}

fn services(settings: &Settings) -> Checked {
    let all = &settings.service;
    need(all.len() <= MAX_SERVICES, "service", format_args!("may have {MAX_SERVICES} at most"))?;
    for (name, service) in all {
        let key = |field| format!("service.{name}.{field} every_service.{field}");
        let advice = "needs a name of letters, digits and `_` that is no word of a path";
        need(path::is_service_name(name), &format!("service.{name}"), advice)?;
        within(&key("instances"), service.instances, 1, 4096)?;
        within(&key("spread"), service.spread, 0, 10)?;
        within(&key("wait_spread"), service.wait_spread, 0, 10)?;
        within(&key("message_sigma"), service.message_sigma, 0, 2)?;
        within(&key("compressed"), service.compressed, 0, 1)?;
        within(&key("footprint.skew"), service.footprint.skew, 1, 8)?;
        within(&key("footprint.private_copies"), service.footprint.private_copies, 1, 4096)?;
        let has_length = service.instructions.is_some() || service.footprint.trace.is_some();
        need(has_length, &format!("service.{name}"), "needs `instructions` or `footprint.trace`")?;
    }
    let functions: u64 = all.values().map(|service| u64::from(service.instances)).sum();
    let too_many = format_args!("has over {MAX_FUNCTIONS} instances").to_string();
    need(functions <= MAX_FUNCTIONS, "service", too_many)?;
    need(all.values().any(|service| service.share > 0.0), "service", "needs one with a `share`")
}

fn structures(settings: &Settings) -> Checked {
    let (machine, sampling) = (&settings.machine, u64::from(settings.run.sampling));
    let (cores, has_chunks) = (machine.cores, settings.tiles.mode == Partitioning::Chunks);
    let lines = |kib: u32| u64::from(kib) * LINES_PER_KIB;
    let mut total = f64::from(machine.predictor_kib) * 128.0;
    // Each has its size's key, its entries, its ways, and whether it is behind the first level.
    for (name, size, entries, ways, is_deep) in [
        ("l1i", "kib", lines(machine.l1i.kib), machine.l1i.ways, false),
        ("l1d", "kib", lines(machine.l1d.kib), machine.l1d.ways, false),
        ("l1_tlb", "entries", machine.l1_tlb.entries.into(), machine.l1_tlb.ways, false),
        ("l2", "kib", lines(machine.l2.kib), machine.l2.ways, true),
        ("l3", "kib_per_core", lines(machine.l3.kib_per_core), machine.l3.ways, true),
        ("l2_tlb", "entries", machine.l2_tlb.entries.into(), machine.l2_tlb.ways, true),
        ("btb", "entries", machine.btb.entries.into(), machine.btb.ways, true),
    ] {
        if entries == 0 && ["l3", "l2_tlb"].contains(&name) {
            continue;
        }
        within(&format!("machine.{name}.ways"), ways, 1, MAX_WAYS)?;
        let keys = format!("machine.{name}.{size} machine.{name}.ways run.sampling tiles.mode");
        let sets = entries / u64::from(ways);
        need(sets > 0, &keys, format_args!("is too small for {ways} ways"))?;
        let least = sampling * if is_deep && has_chunks { CHUNKS.into() } else { 1 };
        let advice = format!(
            "gives {sets} sets, and a `run.sampling` of {sampling} needs {least}; lower that, or enlarge this"
        );
        need(sets >= least, &keys, advice)?;
        let can_divide = !settings.harvest.regions || ways > 1 || ["l3", "btb"].contains(&name);
        need(
            can_divide,
            &format!("machine.{name}.ways harvest.regions"),
            "is too few for regions",
        )?;
        total += (sets * u64::from(ways.next_power_of_two().max(8))) as f64;
    }
    let pools = f64::from(cores.div_ceil(settings.network.cores_per_node));
    let (caches, pooled) =
        (total * f64::from(cores), pools * lines(settings.memory.pool_mib) as f64 * 1024.0);
    let is_small = (caches + pooled) / sampling as f64 <= MAX_ENTRIES;
    need(
        is_small || caches > pooled,
        "memory.pool_mib run.sampling",
        "is too large for this `run.sampling`",
    )?;
    let keys = "run.sampling machine.cores machine.l3 machine.l2 machine";
    need(is_small, keys, "is too fine for caches this large; raise it")?;
    for (name, sharers) in [("l2", machine.l2.shared_by), ("l3", settings.cores_per_l3())] {
        let keys = format!("machine.{name}.shared_by machine.cores");
        need(cores % sharers == 0, &keys, format_args!("must divide the {cores} cores"))?;
    }
    let is_tiled = settings.tiles.mode != Partitioning::None;
    need(
        !is_tiled || machine.l2.shared_by == 1,
        "tiles.mode machine.l2.shared_by",
        "needs a private L2",
    )
}

fn queues(settings: &Settings) -> Checked {
    let scheduler = &settings.scheduler;
    let has_cores = settings.harvest.cores < settings.machine.cores;
    need(has_cores, "harvest.cores machine.cores", "leaves no core for the services")?;
    let cores = settings.primary_cores();
    let keys = "scheduler.cores_per_queue machine.cores harvest.cores";
    let advice = format!("must divide the {cores} cores that run services");
    need(cores % settings.cores_per_queue() == 0, keys, advice)?;
    let queues = settings.queues() + u32::from(settings.has_batch_job());
    for (key, count) in [("managers", scheduler.managers), ("chunks", scheduler.chunks)] {
        let keys = format!("scheduler.{key} {keys} scheduler.hardware_queue");
        let is_enough = !scheduler.hardware_queue || count == 0 || count >= queues;
        need(is_enough, &keys, format_args!("is too few for {queues} queues"))?;
    }
    Ok(())
}
