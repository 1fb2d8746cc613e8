//! Reads the configuration from its file, and from the `conf.d` folder beside that.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use manx_host::sysfs::name_of;
use manx_protocol::config::explain;
use serde::de::DeserializeOwned;
use toml::{Table, Value};

const FOLDER: &str = "conf.d";

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{path}, line {line}: {problem}")]
    Invalid { path: PathBuf, line: usize, problem: String },
    #[error("{path} and its {FOLDER} together: {problem}")]
    Merged { path: PathBuf, problem: String },
    #[error(
        "{0} must belong to root, to you or to the configuration's owner, and not be open to all"
    )]
    Untrusted(PathBuf),
}

/// The settings, the table that they came from, and the files and folder that were read.
pub(crate) struct Loaded<T> {
    pub settings: T,
    pub written: Table,
    pub paths: Vec<PathBuf>,
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> ConfigError {
    move |cause| ConfigError::Read { path: path.to_owned(), cause }
}

/// The folder's `*.toml` files, in order of name. Editors' hidden files are left out.
fn drop_ins(folder: &Path, main: &Path) -> Result<Vec<PathBuf>, ConfigError> {
    // Beside a file in a folder such as /tmp, anybody could have made this one.
    let metadata = folder.metadata().map_err(unreadable(folder))?;
    let owner = main.metadata().map_err(unreadable(main))?.uid();
    let is_trusted = [0, owner, nix::unistd::geteuid().as_raw()].contains(&metadata.uid());
    if !is_trusted || metadata.mode() & 0o002 != 0 {
        return Err(ConfigError::Untrusted(folder.into()));
    }
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut files = Vec::from_iter(entries.map_err(unreadable(folder))?.iter().map(|it| it.path()));
    files.retain(|file| name_of(file).ends_with(".toml") && !name_of(file).starts_with('.'));
    files.sort();
    Ok(files)
}

/// Tables are merged, lists of tables are joined, and any other value replaces the earlier one.
fn merge(earlier: &mut Table, later: Table) {
    for (key, value) in later {
        match (earlier.get_mut(&key), value) {
            (Some(Value::Table(known)), Value::Table(more)) => merge(known, more),
            (Some(Value::Array(known)), Value::Array(more))
                if known.first().is_some_and(Value::is_table) =>
            {
                known.extend(more)
            }
            (_, value) => drop(earlier.insert(key, value)),
        }
    }
}

pub(crate) fn load<T: DeserializeOwned>(main: &Path) -> Result<Loaded<T>, ConfigError> {
    let folder = Some(main.with_file_name(FOLDER)).filter(|folder| folder.is_dir());
    let mut paths = vec![main.to_owned()];
    if let Some(folder) = &folder {
        paths.extend(drop_ins(folder, main)?);
    }

    let mut written = Table::new();
    let mut incomplete = Vec::new();
    for path in &paths {
        let text = fs::read_to_string(path).map_err(unreadable(path))?;
        let locate = |error: &toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count() + 1;
            ConfigError::Invalid { path: path.clone(), line, problem: explain(error.message()) }
        };
        // Each file is first judged alone, since only then does an error have a line.
        match toml::from_str::<T>(&text) {
            // Another file may have the key.
            Err(error) if error.message().starts_with("missing field") => {
                incomplete.push((error.message().to_owned(), locate(&error)))
            }
            Err(error) => return Err(locate(&error)),
            Ok(_) => {}
        }
        merge(&mut written, text.parse().map_err(|error| locate(&error))?);
    }
    let settings = written.clone().try_into().map_err(|error: toml::de::Error| {
        let located = incomplete.into_iter().find(|(message, _)| message == error.message());
        let merged = ConfigError::Merged { path: main.into(), problem: explain(error.message()) };
        located.map_or(merged, |(_, invalid)| invalid)
    })?;
    paths.extend(folder);
    Ok(Loaded { settings, written, paths })
}
