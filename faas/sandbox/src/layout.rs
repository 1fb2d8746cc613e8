//! Which of the host's files functions see.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use serde::Serialize;

const SYSTEM: [&str; 13] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/opt",
    "/etc",
    // These are often links to somewhere under /run or /var.
    "/etc/resolv.conf",
    "/etc/localtime",
    "/var/cache/fontconfig",
    // Numerical libraries size themselves by these.
    "/sys/devices/system",
    "/sys/kernel/mm",
];
const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
/// Each cell has its own.
const TEMPORARY: [&str; 2] = ["/tmp", "/dev/shm"];
/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// Its paths hold no links, except the last part of those in `links`.
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Layout {
    readable: BTreeSet<PathBuf>,
    writable: BTreeSet<PathBuf>,
    links: BTreeMap<PathBuf, PathBuf>,
    /// Secrets that lie inside what is shown.
    hidden: BTreeSet<PathBuf>,
    #[serde(skip)]
    secrets: BTreeSet<PathBuf>,
    /// Shown folders where an interpreter has files that only their owner can reach.
    #[serde(skip)]
    pub(super) private: BTreeSet<PathBuf>,
}

impl Layout {
    /// Paths that do not exist are left out.
    pub(super) fn new(
        interpreters: &[PathBuf],
        readable: &[PathBuf],
        writable: &[PathBuf],
        secrets: &[PathBuf],
    ) -> Self {
        let mut layout = Self::default();
        let mut resolve = |paths: &[PathBuf]| -> BTreeSet<_> {
            let existing = paths.iter().filter(|path| path.exists());
            let found = existing.filter_map(|path| follow(Path::new("/"), path, &mut layout.links));
            found.filter(|path| path.parent().is_some()).collect()
        };
        let (interpreters, writable) = (resolve(interpreters), outermost(&resolve(writable)));
        let system = resolve(&Vec::from_iter(SYSTEM.iter().map(PathBuf::from).chain(resolver())));
        let named = resolve(readable);
        layout.readable = outermost(&(&(&interpreters | &system) | &named));
        layout.readable.retain(|path| !is_inside(path, &writable));
        let is_exception = |path: &PathBuf| is_inside(path, &writable) && !writable.contains(path);
        layout.readable.extend(named.into_iter().filter(is_exception));
        layout.writable = writable;
        layout.secrets = secrets.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let shown = &layout.readable | &layout.writable;
        layout.hidden = outermost(&layout.secrets);
        layout.hidden.retain(|secret| is_inside(secret, &shown));
        let is_private = |top: &&PathBuf| {
            let parts = interpreters.iter().flat_map(|path| path.ancestors());
            parts.filter(|part| part.starts_with(top)).any(is_closed_to_others)
        };
        layout.private = layout.readable.iter().filter(is_private).cloned().collect();
        layout
    }

    /// Whether only a mount on the file itself hides it. Replacing the file removes that mount.
    pub(super) fn is_thinly_hidden(&self, file: &Path) -> bool {
        file.canonicalize().is_ok_and(|file| self.hidden.contains(&file))
    }

    /// The shown paths and links that a cell's own /tmp and /dev/shm would cover.
    pub(super) fn beneath_temporary(&self) -> (Vec<PathBuf>, BTreeMap<PathBuf, PathBuf>) {
        let is_covered = |path: &Path| TEMPORARY.iter().any(|folder| path.starts_with(folder));
        let shown = outermost(&(&self.readable | &self.writable));
        let mut links = self.links.clone();
        links.retain(|link, _| is_covered(link) && !is_inside(link, &shown));
        (shown.into_iter().filter(|path| is_covered(path)).collect(), links)
    }

    /// The layout as Landlock rules. Landlock cannot hide a file, so they allow all that is around
    /// it.
    pub(super) fn for_landlock(&self, own: &[&Path], runtime: &Path) -> Paths {
        let around = |paths: &BTreeSet<PathBuf>, extra: &[&str]| {
            let mut found = Vec::new();
            for path in paths.iter().map(PathBuf::as_path).chain(extra.iter().map(Path::new)) {
                self.add_all_but_secrets(path, &mut found);
            }
            found
        };
        let mut readable = around(&self.readable, &["/proc"]);
        readable.push(runtime.to_owned());
        let mut writable = around(&self.writable, &DEVICES);
        writable.extend(own.iter().map(|path| path.to_path_buf()));
        Paths { readable, writable }
    }

    fn add_all_but_secrets(&self, path: &Path, found: &mut Vec<PathBuf>) {
        if !self.secrets.iter().any(|secret| secret.starts_with(path)) {
            found.push(path.to_owned());
        } else if !self.secrets.contains(path) {
            let entries = fs::read_dir(path).into_iter().flatten().flatten();
            let paths = entries.map(|entry| entry.path());
            for inner in paths.filter(|path| !path.is_symlink() && path.to_str().is_some()) {
                self.add_all_but_secrets(&inner, found);
            }
        }
    }
}

/// The folder of a name service's own resolv.conf, which it replaces whenever the network changes.
fn resolver() -> Option<PathBuf> {
    let folder = fs::canonicalize("/etc/resolv.conf").ok()?.parent()?.to_owned();
    folder.parent()?.starts_with("/run").then_some(folder)
}

fn is_inside(path: &Path, folders: &BTreeSet<PathBuf>) -> bool {
    path.ancestors().any(|folder| folders.contains(folder))
}

fn outermost(paths: &BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
    let is_outermost =
        |path: &&PathBuf| !path.parent().is_some_and(|parent| is_inside(parent, paths));
    paths.iter().filter(is_outermost).cloned().collect()
}

fn is_closed_to_others(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| {
        let needed = if found.is_dir() { 0o5 } else { 0o4 };
        found.mode() & needed != needed
    })
}

/// The real path for a process that has this root, noting each link on the way. It need not exist.
pub fn follow(root: &Path, path: &Path, links: &mut BTreeMap<PathBuf, PathBuf>) -> Option<PathBuf> {
    let mut path = std::path::absolute(path).ok()?;
    'restart: for _ in 0..MAX_LINKS {
        let mut real = PathBuf::new();
        let mut parts = path.components();
        while let Some(part) = parts.next() {
            match part {
                Component::ParentDir => drop(real.pop()),
                part => real.push(part),
            }
            // With "." at its end, a root under /proc is not itself taken for a link.
            if let Ok(target) = root.join(".").join(real.strip_prefix("/").ok()?).read_link() {
                let whole = real.parent()?.join(&target);
                links.insert(real, target);
                path = whole.components().chain(parts).collect();
                continue 'restart;
            }
        }
        return Some(real);
    }
    None
}

#[derive(Debug, Serialize)]
pub(super) struct Paths {
    pub(super) readable: Vec<PathBuf>,
    pub(super) writable: Vec<PathBuf>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_kept_and_secrets_are_hidden_or_walked_around() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().canonicalize().unwrap().join(name);
        ["real/lib", "shared/data", "shared/open"]
            .iter()
            .for_each(|name| fs::create_dir_all(at(name)).unwrap());
        std::os::unix::fs::symlink("real", at("alias")).unwrap();
        let interpreters = [at("alias/lib"), at("absent")];
        let layout = Layout::new(&interpreters, &[], &[at("shared")], &[at("shared/data")]);
        assert!(layout.readable.contains(&at("real/lib")));
        assert!(!layout.readable.contains(&at("absent")));
        assert_eq!(layout.links[&at("alias")], Path::new("real"));
        assert_eq!(layout.hidden, [at("shared/data")].into());
        let mut writable = layout.for_landlock(&[], Path::new("/runtime")).writable;
        writable.retain(|path| !path.starts_with("/dev"));
        assert_eq!(writable, [at("shared/open")]);
    }
}
