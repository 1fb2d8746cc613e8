//! How much code and data a process touches, from the accessed bits of its pages.

use std::fs;

use crate::thread::Tid;

/// Starts a new measurement. Without permission, the footprint is all that the process ever
/// touched.
pub fn restart(pid: Tid) {
    // The first clears the bits. The second flushes the TLB, without which hot pages set none.
    for command in ["1", "4"] {
        let _ = fs::write(format!("/proc/{pid}/clear_refs"), command);
    }
}

/// KiB of code and of data, since [`restart`].
pub fn read(pid: Tid) -> Option<[u32; 2]> {
    Some(add_up(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/smaps")).ok()?)))
}

fn add_up(smaps: &str) -> [u32; 2] {
    let (mut kib, mut touched) = ([0_u32; 2], 0);
    for line in smaps.lines() {
        let mut words = line.split_whitespace();
        match words.next() {
            Some("Referenced:") => touched = words.next().and_then(|n| n.parse().ok()).unwrap_or(0),
            Some("VmFlags:") => {
                let total = &mut kib[usize::from(!words.any(|flag| flag == "ex"))];
                *total = total.saturating_add(touched);
            }
            _ => {}
        }
    }
    kib
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_maps_add_up_without_overflow() {
        let maps = "Referenced: 12 kB\nVmFlags: rd ex\nReferenced: 8 kB\nVmFlags: rd wr\n";
        assert_eq!(add_up(maps), [12, 8]);
        manx_mutate::text(&[maps], |text| add_up(text) != [0; 2]);
    }
}
