//! Occupancy and bandwidth through `pqos -I`.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use manx_agent::sweep::{self, PqosGroups};

use super::Figure;
use crate::commands::subject::Tool;

pub(super) struct Pqos {
    tool: Tool,
    file: PathBuf,
    /// The lines that it wrote while the command was stopped.
    early_lines: usize,
    /// After the tool, so that it is dropped once that has ended.
    _groups: PqosGroups,
}

fn read(file: &Path) -> String {
    std::fs::read_to_string(file).unwrap_or_default()
}

impl Pqos {
    /// Returns once it has taken a sample.
    pub(super) fn attach(pid: i32, sysroot: &Path, file: PathBuf) -> Result<Self, String> {
        // Left to itself, pqos would mount it.
        if !sweep::is_mounted(sysroot) {
            return Err("pqos needs resctrl, which is not mounted; see `manx doctor`".into());
        }
        if sysroot != Path::new("/") {
            return Err("pqos cannot be given a sysroot".into());
        }
        let groups = PqosGroups::note(sysroot).map_err(|error| error.to_string())?;
        let mut tool = Tool::start("pqos", "intel-cmt-cat", |command| {
            command.args(["-I", "-i", "1", "-u", "csv", "-p", &format!("all:{pid}"), "-o"]);
            command.arg(&file).args(["--disable-mon-ipc", "--disable-mon-llc_miss"]);
            command.stdin(Stdio::null());
        })?;
        tool.wait_until(|| read(&file).lines().count() > 1)?;
        Ok(Self { tool, early_lines: read(&file).lines().count(), file, _groups: groups })
    }
}

/// The list of cores has commas in it, so columns are counted from the right.
fn column(text: &str, skipped: usize, name: &str) -> Result<Vec<f64>, String> {
    let place = text.lines().next().and_then(|header| header.rsplit(',').position(|it| it == name));
    let place = place.ok_or("resctrl does not monitor this on this machine")?;
    let cell = |line: &str| line.rsplit(',').nth(place)?.parse::<f64>().ok();
    let values = Vec::from_iter(text.lines().skip(skipped).filter_map(cell));
    match values.iter().any(|&value| value > 0.0) {
        true => Ok(values),
        false if values.is_empty() => Err("it ended within pqos's interval of 100 ms".into()),
        // That is how pqos prints a counter that resctrl calls unavailable.
        false => Err("pqos read only zeros".into()),
    }
}

/// The most KiB in the L3, and the mean MB/s to all memory and to local memory.
pub(super) fn figures(pqos: Result<Pqos, String>) -> [Figure; 3] {
    let ended = pqos.map(|mut pqos| {
        pqos.tool.stop();
        (read(&pqos.file), pqos.early_lines)
    });
    let values = |name| {
        let (text, skipped) = ended.as_ref().map_err(String::clone)?;
        column(text, *skipped, name)
    };
    let mean = |name| values(name).map(|all| all.iter().sum::<f64>() / all.len() as f64);
    let most = values("LLC[KB]").map(|all| all.into_iter().fold(0.0, f64::max));
    let local = mean("MBL[MB/s]");
    let total = mean("MBT[MB/s]").or_else(|reason| {
        local.as_ref().ok().zip(mean("MBR[MB/s]").ok()).map(|(near, far)| near + far).ok_or(reason)
    });
    [most, total, local]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_reports_give_values_or_a_reason() {
        let report =
            "Time,PID,Core,LLC[KB],MBL[MB/s]\n1,\"7\",\"0,1\",64.0,9.5\n2,\"7\",\"0\",96.0,0\n";
        assert_eq!(column(report, 1, "LLC[KB]"), Ok(vec![64.0, 96.0]));
        manx_mutate::text(&[report], |text| column(text, 1, "LLC[KB]").is_ok());
    }
}
