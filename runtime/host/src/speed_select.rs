//! Speed Select's core-power classes, through the kernel's own `intel-speed-select`, which knows
//! each generation's mailbox. This has not met the hardware.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use manx_types::CoreSet;

const DEVICE: &str = "dev/isst_interface";
const TOOL: &str = "intel-speed-select";

/// The tool reports on its standard error.
fn core_power(cores: CoreSet, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(TOOL);
    if !cores.is_empty() {
        command.args(["--cpu", &cores.to_string()]);
    }
    let output = command.arg("core-power").args(arguments).stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("cannot run {TOOL}: {error}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let complaint = text.lines().map(str::trim).find(|line| line.contains(":failed"));
    match complaint.or((!output.status.success()).then(|| text.lines().last().unwrap_or(""))) {
        Some(line) => Err(format!("{TOOL} failed: {}", line.trim())),
        None => Ok(text),
    }
}

pub fn is_enabled(sysroot: &Path) -> Result<bool, String> {
    let says = |text: String| text.contains("clos-enable-status:enabled");
    Ok(sysroot.join(DEVICE).exists() && says(core_power(CoreSet::default(), &["info"])?))
}

pub fn classes(cores: CoreSet) -> Result<BTreeMap<usize, u8>, String> {
    let (mut classes, mut core) = (BTreeMap::new(), None);
    for line in core_power(cores, &["get-assoc"])?.lines().map(str::trim) {
        core = line.strip_prefix("cpu-").map_or(core, |number| number.parse().ok());
        classes.extend(core.zip(line.strip_prefix("clos:").and_then(|it| it.parse::<u8>().ok())));
    }
    let is_whole = classes.keys().copied().eq(cores.iter().map(|core| core.0));
    is_whole.then_some(classes).ok_or_else(|| format!("{TOOL} gave no class for core {cores}"))
}

pub fn assign(cores: CoreSet, class: u8) -> Result<(), String> {
    core_power(cores, &["assoc", "--clos", &class.to_string()]).map(drop)
}
