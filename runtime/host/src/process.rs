//! Walks a process's threads and descendants in /proc.

use std::fs;

use crate::thread::{Tid, ids_in};

#[derive(Debug)]
pub struct Process {
    pub pid: Tid,
    pub threads: Vec<Tid>,
}

/// Empty for a process that has ended.
pub fn threads_of(pid: Tid) -> Vec<Tid> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The kernel lists each child under the thread that forked it.
fn children(pid: Tid, threads: &[Tid]) -> impl Iterator<Item = Tid> {
    threads.iter().flat_map(move |tid| ids_in(format!("/proc/{pid}/task/{tid}/children")))
}

pub fn has_children(pid: Tid) -> bool {
    children(pid, &threads_of(pid)).next().is_some()
}

/// `root`, and then its descendants. It reads /proc only as far as the caller iterates.
pub fn tree(root: Tid) -> impl Iterator<Item = Process> {
    let mut unvisited = vec![root];
    std::iter::from_fn(move || {
        let pid = unvisited.pop()?;
        let threads = threads_of(pid);
        unvisited.extend(children(pid, &threads));
        Some(Process { pid, threads })
    })
}
