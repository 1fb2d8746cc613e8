//! What every cell of a node is made from.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use faas_config::Config;
use manx_host::limit_group::LimitTree;
use sha2::{Digest, Sha256};

use super::error::LaunchError;
use super::layout::Layout;
use super::protection::Protection;
use super::protocol::{Enclosure, User};
use super::runtimes::Runtimes;
use super::seccomp;

/// Where a cell has the handler code. enclosure.py puts it there.
const ENCLOSED_RUNTIME: &str = "/manx/runtime";
const CONFIG_FOLDER: &str = "/etc/manx";

#[derive(Debug)]
pub(super) struct SandboxSetup {
    pub(super) protection: Protection,
    pub(super) runtimes: Runtimes,
    pub(super) layout: Layout,
    pub(super) cgroups: Option<LimitTree>,
    pub(super) settings: faas_config::Sandbox,
    pub(super) functions: faas_config::Functions,
    /// Holds a folder for each loaded action.
    pub(super) code: PathBuf,
    mount_point: PathBuf,
    pub(super) needs_user_namespace: bool,
    /// The seccomp programs for an ordinary action and for a `fresh` one.
    filters: [String; 2],
}

impl SandboxSetup {
    pub(super) async fn new(config: &Config, scratch: &Path) -> Result<Self, LaunchError> {
        let settings = config.sandbox.clone();
        settings.check().map_err(LaunchError::Settings)?;
        let mut protection = Protection::assumed(settings.enabled);
        let claimed = settings.enabled.then(LimitTree::claim).transpose();
        let cgroups = claimed.unwrap_or_else(|error| {
            protection.cgroups = Err(error.to_string());
            None
        });
        let is_root = nix::unistd::geteuid().is_root();
        if !is_root {
            protection.users = Err("the server is not root".into());
        }
        let runtimes = Runtimes::install(&config.functions, &scratch.join("runtime")).await?;
        let data_dir = scratch.parent().unwrap_or(scratch);
        let secrets: Vec<_> = [data_dir.to_owned(), CONFIG_FOLDER.into()]
            .into_iter()
            .chain(config.paths.clone())
            .chain(config.server.tls_key.clone())
            .chain(config.cluster.tls_key.clone())
            .chain(config.rack.as_ref().and_then(|rack| rack.tls_key.clone()))
            .chain(settings.hidden.clone())
            .collect();
        let layout =
            Layout::new(&runtimes.paths(), &settings.readable, &settings.writable, &secrets);
        let (code, mount_point) = (scratch.join("code"), scratch.join("root"));
        [&code, &mount_point].into_iter().try_for_each(fs::create_dir)?;
        Ok(Self {
            protection,
            runtimes,
            layout,
            cgroups,
            settings,
            functions: config.functions.clone(),
            code,
            mount_point,
            needs_user_namespace: !is_root,
            filters: [false, true].map(seccomp::program),
        })
    }

    /// Refuses a file of secrets that functions could come to read, unless it is the operator who
    /// has shown them its folder.
    pub(super) fn check_hidden(&self, file: &Path) -> Result<(), LaunchError> {
        let is_public = file.metadata().is_ok_and(|found| found.mode() & 0o004 != 0);
        let is_at_risk = self.has_namespaces()
            && self.layout.is_thinly_hidden(file)
            && (is_public || self.protection.users.is_err());
        if !is_at_risk {
            return Ok(());
        }
        let problem = format!(
            "functions could read {} if it were replaced, as editors do; move it to \
             {CONFIG_FOLDER}, or add its folder to `sandbox.hidden`",
            file.display()
        );
        let real = file.canonicalize()?;
        let named = self.settings.readable.iter().chain(&self.settings.writable);
        if !named.flat_map(fs::canonicalize).any(|folder| real.starts_with(folder)) {
            return Err(LaunchError::Settings(problem));
        }
        tracing::warn!("{problem}");
        Ok(())
    }

    pub(super) fn has_namespaces(&self) -> bool {
        self.protection.namespaces.is_ok()
    }

    pub(super) fn enclosure(&self) -> Option<Enclosure<'_>> {
        self.has_namespaces().then(|| Enclosure {
            layout: &self.layout,
            needs_user_namespace: self.needs_user_namespace,
            runtime: &self.runtimes.folder,
            code: &self.code,
            mount_point: &self.mount_point,
            cgroup_prefixes: self.cgroups.iter().flat_map(LimitTree::prefixes).collect(),
        })
    }

    /// Where function processes find the handler code.
    pub(super) fn runtime_folder(&self) -> &Path {
        if self.has_namespaces() { Path::new(ENCLOSED_RUNTIME) } else { &self.runtimes.folder }
    }

    /// The user follows from the action's name, so that its files in a shared folder stay its own.
    pub(super) fn user_of(&self, action: &str) -> User {
        let hash = u32::from_be_bytes(Sha256::digest(action)[..4].try_into().expect("4 bytes"));
        let first = self.protection.users.is_ok().then_some(self.settings.first_user.get());
        User { user: first.map(|first| first + hash % self.settings.users), group: first }
    }

    pub(super) fn filter(&self, is_fresh: bool) -> Option<&str> {
        self.protection.seccomp.is_ok().then_some(&self.filters[usize::from(is_fresh)])
    }

    /// Points programs at a folder that they can write to, unless the operator has named one.
    pub(super) fn home_variables(&self, folder: &Path) -> io::Result<BTreeMap<String, String>> {
        let folder = folder.to_str().ok_or(io::ErrorKind::InvalidData)?;
        let names =
            ["HOME", "TMPDIR"].into_iter().filter(|name| !self.functions.env.contains_key(*name));
        Ok(names.map(|name| (name.into(), folder.into())).collect())
    }
}
