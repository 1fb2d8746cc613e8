//! Copies to a job's group the limits that it would otherwise leave behind.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::group::Group;
use crate::cgroup::CgroupError;
use crate::sysfs::read_value;

/// Gives `group` the tightest limits of `home` and of the groups above it.
pub(super) fn copy(home: &Path, group: &Group) -> Result<(), CgroupError> {
    let left: Vec<_> = home.ancestors().take_while(|at| at.starts_with(&group.tree)).collect();
    // The top of the tree still limits the job, except through v1's throttles.
    let left = if group.controller == "blkio" { &left } else { &left[..left.len() - 1] };
    let files = fs::read_dir(&group.path).into_iter().flatten().flatten();
    for file in files.filter_map(|entry| entry.file_name().into_string().ok()) {
        if is_ceiling(&file) {
            let texts = left.iter().filter_map(|at| read_value(at.join(&file)));
            tightest(texts).iter().try_for_each(|line| group.write(&file, line))?;
        }
    }
    copy_cpu_quota(left, group)?;
    ["cpuset.cpus", "cpuset.mems"].into_iter().try_for_each(|file| copy_cpuset(left, group, file))
}

/// On v2, every controller names its ceilings `.max` or `.high`.
fn is_ceiling(file: &str) -> bool {
    let is_throttle = file.starts_with("blkio.throttle.") && file.ends_with("_device");
    is_throttle || file != "cpu.max" && (file.ends_with(".max") || file.ends_with(".high"))
}

/// The lines to write for the least of each limit in `texts`. A line is `N`, `KEY N` or
/// `KEY NAME=N …`, where `N` may be `max`.
fn tightest(texts: impl Iterator<Item = String>) -> Vec<String> {
    let mut least = BTreeMap::<String, (f64, String)>::new();
    for text in texts {
        for line in text.lines() {
            let (key, fields) = line.split_at(line.find(' ').map_or(0, |space| space + 1));
            for field in fields.split(' ') {
                let (name, value) = field.split_at(field.find('=').map_or(0, |sign| sign + 1));
                // An unset hugetlb limit reads as nearly 2^63, rather than as `max`.
                let Some(number) = value.parse().ok().filter(|&it: &f64| it < 9e18) else {
                    continue;
                };
                let known = least.entry(format!("{key}{name}")).or_insert((number, value.into()));
                if number < known.0 {
                    *known = (number, value.into());
                }
            }
        }
    }
    least.into_iter().map(|(start, (_, value))| start + &value).collect()
}

fn copy_cpu_quota(left: &[&Path], group: &Group) -> Result<(), CgroupError> {
    let quota_and_period = |at: &&Path| -> Option<(u64, u64)> {
        let read = |file| read_value(at.join(file));
        let on_v1 = || Some(read("cpu.cfs_quota_us")? + " " + &read("cpu.cfs_period_us")?);
        let text = read("cpu.max").or_else(on_v1)?;
        let (quota, period) = text.split_once(' ')?;
        Some((quota.parse().ok()?, period.parse().ok()?))
    };
    let share = |&(quota, period): &(u64, u64)| quota as f64 / period as f64;
    let quotas = left.iter().filter_map(quota_and_period);
    let Some((quota, period)) = quotas.min_by(|a, b| share(a).total_cmp(&share(b))) else {
        return Ok(());
    };
    if group.is_v2() {
        return group.write("cpu.max", &format!("{quota} {period}"));
    }
    group.write("cpu.cfs_period_us", &period.to_string())?;
    group.write("cpu.cfs_quota_us", &quota.to_string())
}

fn copy_cpuset(left: &[&Path], group: &Group, file: &str) -> Result<(), CgroupError> {
    let nearest = left.iter().find(|at| read_value(at.join(file)).is_some_and(|it| !it.is_empty()));
    let effective = nearest.and_then(|at| read_value(at.join(format!("{file}.effective"))));
    effective.map_or(Ok(()), |value| group.write(file, &value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_device_gets_the_least_of_each_limit() {
        let texts = ["8:0 rbps=9 wbps=max\n8:16 rbps=max wbps=5", "8:0 rbps=10 wbps=7", ""];
        let lines = tightest(texts.into_iter().map(String::from));
        assert_eq!(lines, ["8:0 rbps=9", "8:0 wbps=7", "8:16 wbps=5"]);
    }

    #[test]
    fn a_v2_group_takes_the_tightest_limits_above_another() {
        let cases = [
            ("memory.max", "1000", "2000", "1000"),
            ("memory.high", "max", "max", "unset"),
            ("pids.max", "max", "7", "7"),
            ("cpu.max", "50000 100000", "9000 10000", "50000 100000"),
            ("cpu.uclamp.max", "max", "12.50", "12.50"),
            ("misc.max", "sev 4", "sev max", "sev 4"),
            ("cpuset.cpus", "2-5", "", "2-3"),
            ("cpuset.cpus.effective", "2-3", "2-3", "unset"),
        ];
        let tree = tempfile::tempdir().unwrap();
        let [slice, unit, job] = ["slice", "slice/unit", "job"].map(|it| tree.path().join(it));
        for (file, outer, inner, _) in cases {
            for (folder, text) in [(&slice, outer), (&unit, inner), (&job, "unset")] {
                fs::create_dir_all(folder).unwrap();
                fs::write(folder.join(file), text).unwrap();
            }
        }
        let group = Group { tree: tree.path().into(), controller: String::new(), path: job };
        copy(&unit, &group).unwrap();
        for (file, .., expected) in cases {
            assert_eq!(group.read(file).unwrap(), expected, "{file}");
        }
    }
}
