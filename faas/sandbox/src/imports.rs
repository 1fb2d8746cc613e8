//! Reads which packages an action imports before it does anything that could change their import.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

const MAX_SOURCE_BYTES: u64 = 1 << 20;
const MAX_OWN_MODULES: usize = 32;
const MAX_IMPORTS: usize = 64;
const MAX_LINE_BYTES: usize = 512;
/// A line with one of these may change how later packages load.
const PREPARATIONS: [&str; 10] = [
    "environ",
    "putenv",
    "dotenv",
    "sys.path",
    "sys.modules",
    "meta_path",
    "addsitedir",
    "patch",
    "chdir",
    "CDLL",
];

/// Modules, in the order of their import, each with the names that are taken from it.
pub(super) type Imports = Vec<(String, Vec<String>)>;

#[derive(Debug, Default)]
pub(super) struct Scan {
    pub(super) imports: Imports,
    /// The top-level modules that the action brings, which come before the node's.
    pub(super) own: BTreeSet<String>,
}

impl Scan {
    /// `None` for an action that brings packages of its own, which the node's might pick up.
    pub(super) fn of(folder: &Path, entry_point: &str) -> Option<Self> {
        let mut scan = Self::default();
        for entry in fs::read_dir(folder).ok()?.flatten() {
            let name = entry.file_name().into_string().ok()?;
            if name == "virtualenv" || name.ends_with("-info") {
                return None;
            }
            scan.own.insert(top_level(&name).to_owned());
        }
        scan.follow(folder, &folder.join(entry_point), &mut BTreeSet::new());
        Some(scan)
    }

    /// Returns false once it meets one of the [`PREPARATIONS`].
    fn follow(&mut self, folder: &Path, file: &Path, seen: &mut BTreeSet<String>) -> bool {
        let mut source = Vec::new();
        let _ = File::open(file).map(|file| file.take(MAX_SOURCE_BYTES).read_to_end(&mut source));
        let source = String::from_utf8_lossy(&source);
        let statements =
            source.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('#').next());
        for line in statements {
            if PREPARATIONS.iter().any(|word| line.contains(word)) {
                return false;
            }
            if line.starts_with([' ', '\t']) || line.len() > MAX_LINE_BYTES {
                continue;
            }
            for (module, names) in line.split(';').flat_map(parse) {
                if !self.own.contains(top_level(&module)) {
                    self.imports
                        .extend((self.imports.len() < MAX_IMPORTS).then_some((module, names)));
                } else if seen.len() < MAX_OWN_MODULES && seen.insert(module.clone()) {
                    let path = folder.join(module.replace('.', "/"));
                    let files = [path.join("__init__.py"), path.with_extension("py")];
                    if !files.iter().all(|file| self.follow(folder, file, seen)) {
                        return false;
                    }
                }
            }
        }
        true
    }
}

pub(super) fn top_level(module: &str) -> &str {
    module.split('.').next().unwrap_or(module)
}

fn parse(statement: &str) -> Imports {
    let is_name = |name: &str| {
        let is_part = |part: &str| {
            !part.is_empty()
                && !part.starts_with("__")
                && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        name.split('.').all(is_part)
    };
    let names = |list: &str| -> Vec<String> {
        let items = list.split([',', '(', ')']).filter_map(|item| item.split_whitespace().next());
        items.filter(|name| is_name(name)).map(str::to_owned).collect()
    };
    let statement = statement.trim();
    if let Some(list) = statement.strip_prefix("import ") {
        return names(list).into_iter().map(|module| (module, Vec::new())).collect();
    }
    let from = statement.strip_prefix("from ").and_then(|rest| rest.split_once(" import"));
    let from = from.filter(|(module, _)| is_name(module.trim()));
    from.map(|(module, list)| (module.trim().to_owned(), names(list))).into_iter().collect()
}

/// The imports that are of packages in these folders, by top-level name.
pub(super) fn installed(imports: &Imports, folders: &[PathBuf]) -> BTreeSet<String> {
    let is_in = |folder: &Path, name: &str| {
        folder.join(name).join("__init__.py").exists() || folder.join(format!("{name}.py")).exists()
    };
    let names = imports.iter().map(|(module, _)| top_level(module).to_owned());
    names.filter(|name| folders.iter().any(|folder| is_in(folder, name))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scan(files: &[(&str, &str)]) -> Option<Vec<String>> {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        let describe =
            |(module, names): (String, Vec<String>)| [vec![module], names].concat().join(" ");
        Some(Scan::of(folder.path(), "main.py")?.imports.into_iter().map(describe).collect())
    }

    #[test]
    fn imports_are_read_in_order_through_the_actions_own_modules() {
        let main = "\u{feff}import a.b as c, d  # why\r\nN = 1\nimport own\nfrom e import (f as g, h); import i\n  import j\nfrom . import k\nimport l.__main__";
        let found = scan(&[("main.py", main), ("own.py", "import own, m")]).unwrap();
        assert_eq!(found, ["a.b", "d", "m", "e f h", "i"]);
    }

    #[test]
    fn nothing_is_taken_after_a_preparation_or_beside_bundled_packages() {
        let sets_variable = [("main.py", "import a\nos.environ['N'] = '1'\nimport b")];
        assert_eq!(scan(&sets_variable).unwrap(), ["a"]);
        let patches = [("main.py", "import own\nimport b"), ("own.py", "patch_all()")];
        assert_eq!(scan(&patches).unwrap(), [""; 0]);
        assert_eq!(scan(&[("main.py", "import a"), ("a-1.dist-info", "")]), None);
    }

    #[test]
    fn fuzzed_statements_name_only_plain_modules() {
        manx_mutate::text(&["import a.b as c, d", "from e.f import (g as h, i)"], |text| {
            let found = parse(text);
            let is_plain = |it: char| it.is_ascii_alphanumeric() || "._".contains(it);
            for (module, names) in &found {
                assert!(names.iter().chain([module]).all(|name| name.chars().all(is_plain)));
            }
            !found.is_empty()
        });
    }
}
