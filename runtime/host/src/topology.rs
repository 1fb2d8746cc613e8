//! Reads the machine's topology from sysfs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use manx_types::{CoreSet, Topology};

use crate::sysfs::{folders_in, name_of, read_value};

const CPUS: &str = "sys/devices/system/cpu";

#[derive(Debug, thiserror::Error)]
#[error("cannot read the list of online cores from {0}")]
pub struct TopologyError(PathBuf);

fn read_list(path: PathBuf) -> Option<CoreSet> {
    read_value(path)?.parse().ok()
}

pub fn read_online(sysroot: &Path) -> Result<CoreSet, TopologyError> {
    let path = sysroot.join(CPUS).join("online");
    read_list(path.clone()).filter(|online| !online.is_empty()).ok_or(TopologyError(path))
}

pub fn read(sysroot: &Path) -> Result<Topology, TopologyError> {
    let cpus = sysroot.join(CPUS);
    let mut topology = Topology::flat(read_online(sysroot)?);
    let online = topology.online;
    topology.isolated = read_list(cpus.join("isolated")).unwrap_or_default() & online;
    for (core, siblings) in &mut topology.siblings {
        let listed = read_list(cpus.join(format!("cpu{core}/topology/thread_siblings_list")));
        *siblings |= listed.unwrap_or_default() & online;
    }
    let node = |folder: PathBuf| {
        let number = name_of(&folder).strip_prefix("node")?.parse().ok()?;
        let cores = read_list(folder.join("cpulist"))? & online;
        (!cores.is_empty()).then_some((number, cores))
    };
    let folders = folders_in(&sysroot.join("sys/devices/system/node"));
    let nodes: BTreeMap<_, _> = folders.into_iter().filter_map(node).collect();
    if nodes.values().copied().collect::<CoreSet>() == online {
        topology.nodes = nodes;
    }
    Ok(topology)
}
