//! What the kernel says of a function process.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use manx_host::process;
use manx_types::CoreId;
use nix::unistd::Pid;

/// A process tree larger than this is measured only in part.
const MAX_DESCENDANTS: usize = 256;
/// Field 39 of `stat`, counted from the one after the name.
const CORE_FIELD: usize = 36;
const OWN_MEMORY: [&str; 3] = ["RssAnon:", "RssShmem:", "VmSwap:"];

#[derive(Clone, Copy, Debug, Default)]
pub struct Vitals {
    /// The main thread is waiting, as opposed to runnable or stopped.
    pub is_asleep: bool,
    /// Memory that no file backs: the process's own, inherited pages included, and its
    /// descendants' private pages.
    pub memory_bytes: usize,
    /// Descendants that have ended and that nothing has waited for.
    pub zombies: usize,
}

/// All zeros for a process that is gone.
pub fn vitals(pid: Pid) -> Vitals {
    let mut vitals = own_vitals(pid);
    for descendant in process::tree(pid.as_raw()).skip(1).take(MAX_DESCENDANTS) {
        let rollup = rollup(Pid::from_raw(descendant.pid));
        vitals.memory_bytes += sum_kib(&rollup, &["Private_Dirty:"]);
        vitals.zombies += usize::from(rollup.is_empty());
    }
    vitals
}

/// As [`vitals`], without the descendants, each of which can take a millisecond.
pub fn own_vitals(pid: Pid) -> Vitals {
    let status = status(pid);
    let is_asleep = matches!(field(&status, "State:"), Some("S" | "D"));
    Vitals { is_asleep, memory_bytes: sum_kib(&status, &OWN_MEMORY), zombies: 0 }
}

/// Where its main thread is, or last was.
pub fn core(pid: Pid) -> Option<CoreId> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let mut fields = std::str::from_utf8(after_name).ok()?.split_whitespace();
    fields.nth(CORE_FIELD)?.parse().ok().map(CoreId)
}

/// Memory that no file backs, counting shared pages in full and descendants not at all.
pub fn own_bytes(pid: Pid) -> usize {
    sum_kib(&status(pid), &OWN_MEMORY)
}

/// The most that [`own_bytes`] has been, if the files that it maps have stayed the same.
pub fn peak_bytes(pid: Pid) -> usize {
    let status = status(pid);
    sum_kib(&status, &["VmHWM:"]).saturating_sub(sum_kib(&status, &["RssFile:"]))
}

/// Memory that no file backs, with each shared page divided among its sharers. This walks the
/// page tables, so it is much slower than [`vitals`].
pub fn proportional_bytes(pid: Pid) -> usize {
    sum_kib(&rollup(pid), &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"])
}

fn rollup(pid: Pid) -> String {
    fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default()
}

fn status(pid: Pid) -> String {
    // A process can give itself a name that is not UTF-8.
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).unwrap_or_default())
        .into_owned()
}

/// Counts its threads, and its open descriptors.
pub fn has_more_handles_than(pid: Pid, most: usize) -> bool {
    let lists = ["task", "fd"].map(|name| fs::read_dir(format!("/proc/{pid}/{name}")));
    lists.into_iter().flatten().any(|mut list| list.nth(most).is_some())
}

/// Whether it has a file or a folder in one of these open for reading.
pub fn reads_a_file_in(pid: Pid, folders: &[PathBuf]) -> bool {
    let is_read = |link: &fs::DirEntry| {
        // The link's own permissions say how the file was opened.
        link.metadata().is_ok_and(|found| found.mode() & libc::S_IRUSR != 0)
            && fs::read_link(link.path())
                .is_ok_and(|file| folders.iter().any(|folder| file.starts_with(folder)))
    };
    !folders.is_empty()
        && fs::read_dir(format!("/proc/{pid}/fd"))
            .is_ok_and(|links| links.flatten().any(|link| is_read(&link)))
}

/// Whether its working directory has been removed.
pub fn has_lost_its_folder(pid: Pid) -> bool {
    fs::metadata(format!("/proc/{pid}/cwd")).is_ok_and(|folder| folder.nlink() == 0)
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()
}

fn sum_kib(text: &str, names: &[&str]) -> usize {
    names.iter().filter_map(|name| field(text, name)?.parse::<usize>().ok()).sum::<usize>() * 1024
}
