//! `manx flow setup`: a configuration for `accel-config load-config`. It changes nothing itself.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

/// What the first generation of both has, for a device that is not here to ask.
const DSA_ENGINES: u64 = 4;
const IAA_ENGINES: u64 = 8;
const QUEUE_ENTRIES: u64 = 128;
const MAX_TRANSFER_BYTES: u64 = 1 << 30;
const BLOCKS_ON_FAULT: u64 = 1;
const PRIORITY: u8 = 10;

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Mode {
    /// For any number of processes
    Shared,
    /// For one process at a time
    Dedicated,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Only these, such as dsa0,iax1. They need not be on this machine
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    devices: Vec<String>,
    /// The kind of DSA's queue. IAA's is always shared, as QPL needs
    #[arg(long, value_enum, default_value = "shared")]
    mode: Mode,
    /// Give a quarter of each device's entries to a queue for manx_flow.ko
    #[arg(long)]
    kernel: bool,
    /// Write to this file, in place of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Look for devices under DIR/sys
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = crate::commands::folder)]
    sysroot: PathBuf,
}

#[derive(Serialize)]
struct Device {
    dev: String,
    groups: [Group; 1],
}

#[derive(Serialize)]
struct Group {
    dev: String,
    grouped_workqueues: Vec<Queue>,
    grouped_engines: Vec<Engine>,
}

#[derive(Clone, Serialize)]
struct Queue {
    dev: String,
    mode: Mode,
    size: u64,
    group_id: u8,
    priority: u8,
    block_on_fault: u8,
    max_transfer_size: u64,
    r#type: &'static str,
    driver_name: &'static str,
    name: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    threshold: Option<u64>,
}

#[derive(Serialize)]
struct Engine {
    dev: String,
    group_id: u8,
}

/// Whether it is DSA, and its number.
fn parse_name(name: &str) -> Option<(bool, u32)> {
    let number = name.strip_prefix("dsa").or(name.strip_prefix("iax"))?;
    Some((name.starts_with("dsa"), number.parse().ok()?))
}

fn read(folder: &Path, file: &str) -> Option<String> {
    Some(fs::read_to_string(folder.join(file)).ok()?.trim().to_owned())
}

fn configure(options: &Options, folder: &Path, name: &str) -> Result<Device> {
    let Some((is_dsa, id)) = parse_name(name) else {
        bail!("`{name}` is not a device's name, such as dsa0 or iax1");
    };
    let count = |file, usual| read(folder, file).and_then(|it| it.parse().ok()).unwrap_or(usual);
    ensure!(
        read(folder, "pasid_enabled").is_none_or(|it| it != "0"),
        "{name} cannot use programs' addresses; boot with intel_iommu=on,sm_on"
    );
    let abilities = read(folder, "gen_cap");
    let abilities =
        abilities.and_then(|it| u64::from_str_radix(it.trim_start_matches("0x"), 16).ok());
    let entries = count("max_work_queues_size", QUEUE_ENTRIES);
    let kernel_entries = if options.kernel { entries / 4 } else { 0 };
    let (mode, size) = (if is_dsa { options.mode } else { Mode::Shared }, entries - kernel_entries);
    let own = Queue {
        dev: format!("wq{id}.0"),
        mode,
        size,
        group_id: 0,
        priority: PRIORITY,
        block_on_fault: abilities.is_none_or(|bits| bits & BLOCKS_ON_FAULT != 0).into(),
        max_transfer_size: count("max_transfer_size", MAX_TRANSFER_BYTES).min(MAX_TRANSFER_BYTES),
        r#type: "user",
        driver_name: "user",
        name: "manx",
        threshold: (mode == Mode::Shared).then_some(size),
    };
    let kernels = (kernel_entries > 0).then(|| Queue {
        dev: format!("wq{id}.1"),
        mode: Mode::Dedicated,
        size: kernel_entries,
        block_on_fault: 0,
        r#type: "kernel",
        driver_name: if is_dsa { "dmaengine" } else { "crypto" },
        name: if is_dsa { "dmaengine" } else { "iaa_crypto" },
        threshold: None,
        ..own.clone()
    });
    let engines = 0..count("max_engines", if is_dsa { DSA_ENGINES } else { IAA_ENGINES }).min(256);
    let group = Group {
        dev: format!("group{id}.0"),
        grouped_workqueues: [own].into_iter().chain(kernels).collect(),
        grouped_engines: engines
            .map(|it| Engine { dev: format!("engine{id}.{it}"), group_id: 0 })
            .collect(),
    };
    Ok(Device { dev: name.into(), groups: [group] })
}

/// Those that are enabled are someone's, and cannot be configured.
fn free_devices(bus: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(bus).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| parse_name(name).is_some());
    names.sort_by_key(|name| parse_name(name).map(|(_, number)| number));
    ensure!(
        !names.is_empty(),
        "there is no DSA or IAA device in {}; for another machine, give --devices dsa0,iax1",
        bus.display()
    );
    let (taken, free): (Vec<_>, Vec<_>) = names
        .into_iter()
        .partition(|name| read(&bus.join(name), "state").is_some_and(|it| it == "enabled"));
    for name in taken {
        eprintln!(
            "{name} is left out, as it is enabled; `accel-config disable-device {name}` frees it"
        );
    }
    ensure!(!free.is_empty(), "every device is already enabled");
    Ok(free)
}

pub(super) fn run(options: &Options) -> Result<()> {
    let bus = options.sysroot.join("sys/bus/dsa/devices");
    let names =
        if options.devices.is_empty() { free_devices(&bus)? } else { options.devices.clone() };
    let devices = names.iter().map(|name| configure(options, &bus.join(name), name));
    let text = serde_json::to_string_pretty(&devices.collect::<Result<Vec<_>>>()?)? + "\n";
    let Some(path) = &options.output else { return Ok(io::stdout().write_all(text.as_bytes())?) };
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
    eprintln!("To apply it, as root: accel-config load-config --enable -c {}", path.display());
    Ok(())
}
