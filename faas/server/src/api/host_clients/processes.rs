//! Tells functions from their user's other programs, where functions run as the server's user.

use std::collections::HashMap;
use std::fs::{self, DirEntry};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// An argument of the interpreter that all of a server's function processes descend from.
const ROOT_INTERPRETER_ARGUMENT: &[u8] = b"manx_handler";

fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// For the inode of each socket that the user's processes have open, one of those processes.
pub(super) fn holders(user: u32) -> HashMap<u64, u32> {
    let inode = |file: DirEntry| {
        let target = fs::read_link(file.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    let mut holders = HashMap::new();
    for process in entries(Path::new("/proc")) {
        let pid = process.file_name().to_str().and_then(|name| name.parse::<u32>().ok());
        if let Some(pid) = pid.filter(|_| process.metadata().is_ok_and(|it| it.uid() == user)) {
            let sockets = entries(&process.path().join("fd")).filter_map(inode);
            holders.extend(sockets.map(|inode: u64| (inode, pid)));
        }
    }
    holders
}

/// Whether all its ancestors can be traced, and none is this server or another's root interpreter.
/// That interpreter adopts orphans, so a function cannot leave it behind.
pub(super) fn is_no_function(mut pid: u32) -> bool {
    while pid != 0 {
        let Ok(command) = fs::read(format!("/proc/{pid}/cmdline")) else { return false };
        let mut arguments = command.split(|&byte| byte == 0);
        if pid == std::process::id() || arguments.any(|it| it == ROOT_INTERPRETER_ARGUMENT) {
            return false;
        }
        let Some(parent) = parent_of(pid) else { return false };
        pid = parent;
    }
    true
}

/// Zero for the first process, and for one whose parent is outside this pid namespace.
fn parent_of(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    std::str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok()
}
