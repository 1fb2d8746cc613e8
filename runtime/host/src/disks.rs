//! The machine's disks, what a cgroup moves through each, and caps on that.
//!
//! Only devices at the bottom of a stack count as disks. Two logical volumes on one disk compete
//! there, and the kernel charges and throttles a request at every layer.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use crate::sysfs::{FileValue, folders_in, name_of, read_value};

/// A request costs as much as this many bytes, however small it is.
pub const BYTES_PER_REQUEST: u64 = 64 << 10;
/// The caps on bytes and on requests, for reads and for writes: cgroup v2's key, and v1's file.
const CAPS: [(&str, &str); 4] = [
    ("rbps", "blkio.throttle.read_bps_device"),
    ("wbps", "blkio.throttle.write_bps_device"),
    ("riops", "blkio.throttle.read_iops_device"),
    ("wiops", "blkio.throttle.write_iops_device"),
];

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct DeviceNumber(pub u32, pub u32);

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Disk {
    pub name: String,
    pub number: DeviceNumber,
}

/// Running totals.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traffic {
    pub bytes: u64,
    pub requests: u64,
}

/// A whole disk's running totals, flushes included.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    pub requests: u64,
    pub waited_ms: u64,
}

/// A group's four caps on one disk. `None` is no cap.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Caps([Option<u64>; CAPS.len()]);

impl DeviceNumber {
    fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.split_once(':')?;
        Some(Self(major.parse().ok()?, minor.parse().ok()?))
    }
}

impl fmt::Display for DeviceNumber {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.0, self.1)
    }
}

impl Disk {
    fn at(folder: &Path) -> Option<Self> {
        let number = DeviceNumber::parse(&read_value(folder.join("dev"))?)?;
        Some(Self { name: name_of(folder).into(), number })
    }

    pub fn all(sysroot: &Path) -> Vec<Self> {
        let is_disk = |folder: &Path| {
            !["ram", "zram"].iter().any(|prefix| name_of(folder).starts_with(prefix))
                && read_value(folder.join("size")).is_some_and(|size| size != "0")
                && folders_in(&folder.join("slaves")).is_empty()
        };
        let folders = folders_in(&sysroot.join("sys/block"));
        folders.iter().filter(|folder| is_disk(folder)).filter_map(|it| Self::at(it)).collect()
    }

    /// The disks under a partition, a volume or a disk. A file system with no device has none.
    pub fn under(sysroot: &Path, device: DeviceNumber) -> BTreeSet<Self> {
        let mut disks = BTreeSet::new();
        let mut unvisited = vec![sysroot.join(format!("sys/dev/block/{device}"))];
        while let Some(link) = unvisited.pop() {
            let Ok(mut folder) = link.canonicalize() else { continue };
            if folder.join("partition").exists() {
                folder.pop();
            }
            let lower = folders_in(&folder.join("slaves"));
            disks.extend(Self::at(&folder).filter(|_| lower.is_empty()));
            unvisited.extend(lower);
        }
        disks
    }

    /// The fields are described in Linux's Documentation/block/stat.rst.
    pub fn activity(&self, sysroot: &Path) -> Option<Activity> {
        let text = read_value(sysroot.join("sys/block").join(&self.name).join("stat"))?;
        let fields = Vec::from_iter(text.split_whitespace().map(|it| it.parse().unwrap_or(0)));
        let sum = |columns: [usize; 3]| columns.iter().filter_map(|&at| fields.get(at)).sum();
        Some(Activity { requests: sum([0, 4, 15]), waited_ms: sum([3, 7, 16]) })
    }
}

impl Traffic {
    /// What it has used of a cap since `earlier`, in bytes.
    pub fn cost_since(self, earlier: Self) -> u64 {
        let requests = self.requests.saturating_sub(earlier.requests);
        self.bytes.saturating_sub(earlier.bytes).max(requests * BYTES_PER_REQUEST)
    }
}

pub fn has_controller(group: &Path) -> bool {
    group.join("io.max").exists() || group.join(CAPS[0].1).exists()
}

/// What a group and those below it have asked of each device. On cgroup v1, this leaves out the
/// writing back of its page cache.
pub fn traffic_of(group: &Path) -> BTreeMap<DeviceNumber, Traffic> {
    let mut all = BTreeMap::<_, Traffic>::new();
    let mut add = |device, is_bytes, amount| {
        let traffic = all.entry(device).or_default();
        *if is_bytes { &mut traffic.bytes } else { &mut traffic.requests } += amount;
    };
    if let Some(text) = read_value(group.join("io.stat")) {
        for (device, key, amount) in keyed_lines(&text) {
            if ["rbytes", "wbytes", "rios", "wios"].contains(&key) {
                add(device, key.ends_with("bytes"), amount);
            }
        }
        return all;
    }
    for (file, is_bytes) in [("io_service_bytes", true), ("io_serviced", false)] {
        let text = read_value(group.join(format!("blkio.throttle.{file}_recursive")));
        for (device, rest) in device_lines(&text.unwrap_or_default()) {
            let amount = rest.strip_prefix("Read ").or(rest.strip_prefix("Write "));
            add(device, is_bytes, amount.and_then(|it| it.parse().ok()).unwrap_or(0));
        }
    }
    all
}

fn device_lines(text: &str) -> impl Iterator<Item = (DeviceNumber, &str)> {
    let split = text.lines().filter_map(|line| line.split_once(' '));
    split.filter_map(|(device, rest)| Some((DeviceNumber::parse(device)?, rest)))
}

/// Each `KEY=NUMBER` of cgroup v2's lines.
fn keyed_lines(text: &str) -> impl Iterator<Item = (DeviceNumber, &str, u64)> {
    device_lines(text).flat_map(|(device, rest)| {
        let pairs = rest.split(' ').filter_map(|pair| pair.split_once('='));
        pairs.filter_map(move |(key, value)| Some((device, key, value.parse().ok()?)))
    })
}

impl Caps {
    pub fn read(group: &Path, device: DeviceNumber) -> Self {
        let unified = read_value(group.join("io.max"));
        Self(CAPS.map(|(key, file)| match &unified {
            Some(text) => keyed_lines(text).find(|it| (it.0, it.1) == (device, key)).map(|it| it.2),
            None => {
                let text = read_value(group.join(file))?;
                device_lines(&text).find(|it| it.0 == device)?.1.parse().ok()
            }
        }))
    }

    /// These caps, lowered to that rate for reads and again for writes.
    pub fn within(self, bytes_per_second: u64) -> Self {
        // cgroup v2 refuses a cap of one.
        let (bytes, requests) = (bytes_per_second, bytes_per_second / BYTES_PER_REQUEST);
        let wanted = [bytes, bytes, requests, requests].map(|cap| cap.max(2));
        Self(std::array::from_fn(|at| Some(self.0[at].unwrap_or(u64::MAX).min(wanted[at]))))
    }

    /// The writes that give a group these caps.
    pub fn writes(self, group: &Path, device: DeviceNumber) -> Vec<FileValue> {
        let caps = CAPS.into_iter().zip(self.0);
        let path = group.join("io.max");
        if path.exists() {
            let mut value = device.to_string();
            for ((key, _), cap) in caps {
                value += &format!(" {key}={}", cap.map_or("max".into(), |cap| cap.to_string()));
            }
            return vec![FileValue { path, value }];
        }
        let write = |((_, file), cap): ((_, &str), Option<u64>)| FileValue {
            path: group.join(file),
            value: format!("{device} {}", cap.unwrap_or(0)),
        };
        caps.map(write).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_volume_leads_to_the_disks_under_its_partitions() {
        let root = tempfile::tempdir().unwrap();
        let block = root.path().join("sys/block");
        for (name, number) in
            [("sda", "8:0"), ("sda/sda2", "8:2"), ("sdb", "8:16"), ("dm-0", "253:0")]
        {
            fs::create_dir_all(block.join(name).join("slaves")).unwrap();
            fs::write(block.join(name).join("dev"), number).unwrap();
            fs::write(block.join(name).join("size"), "100").unwrap();
        }
        fs::write(block.join("sda/sda2/partition"), "2").unwrap();
        symlink("../../sda/sda2", block.join("dm-0/slaves/sda2")).unwrap();
        fs::create_dir_all(root.path().join("sys/dev/block")).unwrap();
        symlink("../../block/dm-0", root.path().join("sys/dev/block/253:0")).unwrap();

        let names = |disks: Vec<Disk>| Vec::from_iter(disks.into_iter().map(|disk| disk.name));
        assert_eq!(names(Disk::all(root.path())), ["sda", "sdb"]);
        let under = |number| names(Disk::under(root.path(), number).into_iter().collect());
        assert_eq!(under(DeviceNumber(253, 0)), ["sda"]);
        assert!(under(DeviceNumber(0, 40)).is_empty());
    }

    #[test]
    fn a_cap_never_raises_the_owners() {
        let (group, device) = (tempfile::tempdir().unwrap(), DeviceNumber(8, 0));
        let limits =
            "8:16 rbps=1 wbps=1 riops=2 wiops=2\n8:0 rbps=max wbps=1000 riops=max wiops=max";
        fs::write(group.path().join("io.max"), limits).unwrap();
        let writes = Caps::read(group.path(), device).within(1 << 20).writes(group.path(), device);
        assert_eq!(writes[0].value, "8:0 rbps=1048576 wbps=1000 riops=16 wiops=16");
    }
}
