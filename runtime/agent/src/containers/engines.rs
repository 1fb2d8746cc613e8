//! Reads a container's name and labels from the files of Docker or Podman.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};
use serde::Deserialize;

use super::bolt;

/// Podman's own form of a container's configuration.
#[derive(Debug, Deserialize)]
pub(super) struct Description {
    pub name: String,
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerContainer {
    /// It starts with a slash.
    name: String,
    config: DockerConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerConfig {
    labels: Option<BTreeMap<String, String>>,
}

impl Description {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.as_ref()?.get(key).map(String::as_str)
    }
}

/// The engines' folders. Nothing is opened until a container is asked for.
pub(super) struct Engines {
    roots: Vec<PathBuf>,
    databases: OnceCell<Vec<Connection>>,
}

impl Engines {
    pub fn new(sysroot: &Path, roots: &[PathBuf]) -> Self {
        let under_sysroot = |root: &PathBuf| sysroot.join(root.strip_prefix("/").unwrap_or(root));
        Self { roots: roots.iter().map(under_sysroot).collect(), databases: OnceCell::new() }
    }

    /// `None` if no engine has the container, or if its engine is writing at this moment.
    pub fn describe(&self, id: &str) -> Option<Description> {
        let in_any_root =
            |read: fn(&Path, &str) -> _| self.roots.iter().find_map(|it| read(it, id));
        in_any_root(from_docker)
            .or_else(|| self.databases().iter().find_map(|database| from_sqlite(database, id)))
            .or_else(|| in_any_root(from_bolt))
    }

    fn databases(&self) -> &[Connection] {
        let open = |path: PathBuf| {
            let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY);
            database.ok().filter(|database| database.busy_timeout(Duration::ZERO).is_ok())
        };
        let paths = |root: &PathBuf| ["db.sql", "libpod/db.sql"].map(|file| root.join(file));
        self.databases.get_or_init(|| self.roots.iter().flat_map(paths).filter_map(open).collect())
    }
}

fn from_docker(root: &Path, id: &str) -> Option<Description> {
    let json = fs::read(root.join("containers").join(id).join("config.v2.json")).ok()?;
    let DockerContainer { name, config } = serde_json::from_slice(&json).ok()?;
    Some(Description { name: name.trim_start_matches('/').into(), labels: config.labels })
}

/// Podman's database since version 4.8.
fn from_sqlite(database: &Connection, id: &str) -> Option<Description> {
    // The column is declared as text, but Podman stores bytes in it.
    let query = "SELECT CAST(JSON AS TEXT) FROM ContainerConfig WHERE ID = ?";
    let json: String = database.query_row(query, [id], |row| row.get(0)).ok()?;
    serde_json::from_str(&json).ok()
}

/// Podman's earlier database, which an upgraded installation may still use.
fn from_bolt(root: &Path, id: &str) -> Option<Description> {
    let file = File::open(root.join("libpod/bolt_state.db")).ok()?;
    serde_json::from_slice(&bolt::get(&file, &["ctr", id], "config")?).ok()
}
