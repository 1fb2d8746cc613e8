//! Zips a folder of code, without its secrets and whatever its `.manxignore` files name.

use std::fs;
use std::io::{Cursor, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use zip::write::SimpleFileOptions;

use crate::client::output::printable;

const IGNORE_FILE: &str = ".manxignore";
const MAX_IGNORE_BYTES: u64 = 1 << 20;
const MAX_NAMES_SHOWN: usize = 20;

/// Left out at any depth and in any case, unless an ignore file takes one back with `!`.
const USUAL_PATTERNS: &[&str] = &[
    IGNORE_FILE,
    // Environment files, and editors' copies of them.
    ".env",
    ".env[ (._~0-9-]*",
    "[#].env*#",
    "..env*.sw?",
    "*.env",
    ".envrc",
    ".flaskenv",
    // Version control.
    ".git",
    ".hg",
    ".svn",
    // Credentials for other tools.
    ".aws",
    ".git-credentials",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".ssh",
    ".wskprops",
];

struct Packer<'a> {
    top: &'a Path,
    zip: zip::ZipWriter<Cursor<Vec<u8>>>,
    /// The usual patterns, and then those of each folder down to the one that is being added.
    rules: Vec<Gitignore>,
    left_out: Vec<String>,
}

fn rules_from<'a>(
    mut builder: GitignoreBuilder,
    lines: impl Iterator<Item = &'a str>,
) -> Result<Gitignore> {
    builder.allow_unclosed_class(false);
    for (line, number) in lines.zip(1..) {
        builder.add_line(None, line).with_context(|| format!("line {number}"))?;
    }
    Ok(builder.build()?)
}

/// A file that cannot be read stops the deployment, since it may name a secret.
fn rules_in(folder: &Path) -> Result<Gitignore> {
    let path = folder.join(IGNORE_FILE);
    if path.symlink_metadata().is_err() {
        return Ok(Gitignore::empty());
    }
    let text = manx_model::read_text(&path, MAX_IGNORE_BYTES)?;
    ensure!(
        !text.contains(['\0', char::REPLACEMENT_CHARACTER]),
        "{} is not UTF-8 text; save it as UTF-8",
        path.display()
    );
    rules_from(GitignoreBuilder::new(folder), text.lines())
        .with_context(|| path.display().to_string())
}

/// As in git, the nearest file that has a pattern for it decides. `rules` has the nearest first.
fn is_ignored<'a>(rules: impl Iterator<Item = &'a Gitignore>, path: &Path) -> Option<bool> {
    let is_folder = path.is_dir();
    rules.map(|it| it.matched(path, is_folder)).find(|it| !it.is_none()).map(|it| it.is_ignore())
}

impl Packer<'_> {
    /// A pattern for its own name decides. With none, it is treated as what it leads to.
    fn is_left_out(&self, path: &Path, real_folder: &Path) -> Result<bool> {
        let real = real_folder.join(path.file_name().unwrap_or_default());
        match is_ignored(self.rules.iter().rev(), path) {
            None if (real != path || path.is_symlink()) && path.exists() => {
                self.passes_left_out(&real, real_folder)
            }
            verdict => Ok(verdict == Some(true)),
        }
    }

    /// Whether any folder or link on the way to `path` is left out, but for those around `from`.
    fn passes_left_out(&self, path: &Path, from: &Path) -> Result<bool> {
        for step in path.ancestors().take_while(|it| !from.starts_with(it)) {
            let Some((parent, name)) = step.parent().zip(step.file_name()) else { continue };
            let place = parent.canonicalize()?.join(name);
            if from.starts_with(&place) || self.top.starts_with(&place) {
                continue;
            }
            let folders = place.ancestors().skip(1).take_while(|it| it.starts_with(self.top));
            let own = folders.map(rules_in).collect::<Result<Vec<_>>>()?;
            let is_left_out =
                match (is_ignored(own.iter().chain(&self.rules[..1]), &place), place.read_link()) {
                    (None, Ok(target)) => {
                        self.passes_left_out(&place.with_file_name(target), from)?
                    }
                    (verdict, _) => verdict == Some(true),
                };
            if is_left_out {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Links are followed, as `zip -r` follows them. `above` has the real paths of the folders
    /// that this one is in.
    fn add_folder(&mut self, folder: &Path, above: &[PathBuf]) -> Result<()> {
        let real = folder.canonicalize()?;
        ensure!(!above.contains(&real), "{} links to a folder that it is in", folder.display());
        let above = [above, std::slice::from_ref(&real)].concat();
        self.rules.push(rules_in(folder)?);
        let entries = fs::read_dir(folder).with_context(|| folder.display().to_string())?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.sort();
        for path in paths {
            let (name, is_folder) = (path.strip_prefix(self.top)?, path.is_dir());
            if self.is_left_out(&path, &real)? {
                let slash = if is_folder { "/" } else { "" };
                let is_news = !name.ends_with(IGNORE_FILE);
                self.left_out.extend(is_news.then(|| format!("{}{slash}", name.display())));
            } else if is_folder {
                self.zip.add_directory_from_path(name, SimpleFileOptions::default())?;
                self.add_folder(&path, &above)?;
            } else {
                self.add_file(&path, name).with_context(|| path.display().to_string())?;
            }
        }
        self.rules.pop();
        Ok(())
    }

    fn add_file(&mut self, path: &Path, name: &Path) -> Result<()> {
        let metadata = path.metadata()?;
        if metadata.is_file() {
            let mode = metadata.permissions().mode();
            self.zip
                .start_file_from_path(name, SimpleFileOptions::default().unix_permissions(mode))?;
            self.zip.write_all(&fs::read(path)?)?;
        }
        Ok(())
    }
}

/// Says on standard error what it left out.
pub(super) fn zip_folder(folder: &Path) -> Result<Vec<u8>> {
    let top = &folder.canonicalize()?;
    let mut usual = GitignoreBuilder::new(top);
    usual.case_insensitive(true)?;
    let rules = vec![rules_from(usual, USUAL_PATTERNS.iter().copied())?];
    let zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let mut packer = Packer { top, zip, rules, left_out: Vec::new() };
    packer.add_folder(top, &[])?;
    let Packer { zip, mut left_out, .. } = packer;
    if !left_out.is_empty() {
        left_out.sort_by_key(|name| name.trim_end_matches('/').matches('/').count());
        let unshown = left_out.split_off(left_out.len().min(MAX_NAMES_SHOWN)).len();
        let more = if unshown > 0 { format!(" and {unshown} more") } else { String::new() };
        eprintln!(
            "manx: left out {}{more}; a line `!NAME` in {IGNORE_FILE} keeps one",
            printable(&left_out.join(", "))
        );
    }
    Ok(zip.finish()?.into_inner())
}
