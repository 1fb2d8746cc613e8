//! Bases: interpreters that hold some of the node's installed packages, for cells to fork from.
//!
//! A base never holds an action's files. But an import may make a secret, as `multiprocessing` makes
//! its key, so each base serves one namespace.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::empty_cell::EmptyCell;
use super::error::LaunchError;
use super::imports::{self, Imports, Scan};
use super::output::Log;
use super::process::Process;
use super::protocol::{Order, Preloading, Report};
use super::setup::SandboxSetup;

const IMPORT_TIMEOUT: Duration = Duration::from_secs(60);
/// Sets of packages that could not be shared are remembered too, up to this many entries in all.
const MAX_ENTRIES: usize = 256;

/// An interpreter that cells fork from. The root is the one that holds no packages.
#[derive(Debug)]
pub(super) struct Base {
    pub(super) process: Arc<Process>,
    /// The top-level modules that its packages brought in, and the files that they looked for in
    /// the working directory, each up to its first dot.
    modules: BTreeSet<String>,
    /// The base that this one was forked from, and would die with.
    parent: Option<Arc<Base>>,
    pub(super) spare: Mutex<Option<EmptyCell>>,
}

/// Set once the import has been tried. It then holds `None` if the packages cannot be shared.
type LazyBase = Arc<OnceCell<Option<Arc<Base>>>>;

#[derive(Debug)]
struct Entry {
    namespace: String,
    packages: BTreeSet<String>,
    base: LazyBase,
    last_used: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Bases {
    entries: Vec<Entry>,
    /// When each folder of packages last changed.
    versions: Vec<Option<SystemTime>>,
}

/// What an action wants of the node's packages.
#[derive(Debug)]
pub(super) struct WantedPackages {
    namespace: String,
    scan: Scan,
    packages: BTreeSet<String>,
    versions: Vec<Option<SystemTime>>,
}

impl WantedPackages {
    /// This reads files, so it belongs on a thread that may block.
    pub(super) fn of(
        namespace: String,
        code: &Path,
        entry_point: &str,
        package_folders: &[PathBuf],
    ) -> Option<Self> {
        let mut scan = Scan::of(code, entry_point)?;
        let packages = imports::installed(&scan.imports, package_folders);
        scan.imports.retain(|(module, _)| packages.contains(imports::top_level(module)));
        let versions =
            package_folders.iter().map(|folder| folder.metadata().ok()?.modified().ok()).collect();
        (!packages.is_empty()).then_some(Self { namespace, scan, packages, versions })
    }
}

impl Base {
    pub(super) fn root(process: Arc<Process>) -> Arc<Self> {
        Arc::new(Self { process, modules: BTreeSet::new(), parent: None, spare: Mutex::default() })
    }

    /// False if one of the action's own modules or files would have changed the import.
    fn suits(&self, wanted: &WantedPackages) -> bool {
        self.modules.is_disjoint(&wanted.scan.own)
            && self.parent.as_ref().is_none_or(|parent| parent.suits(wanted))
    }

    async fn extend(
        self: &Arc<Self>,
        setup: &SandboxSetup,
        imports: &Imports,
    ) -> Result<Arc<Self>, LaunchError> {
        let (process, output) = self.process.fork(false).await?;
        let env = if setup.has_namespaces() {
            setup.home_variables(Path::new("/tmp"))?
        } else {
            Default::default()
        };
        let order = Order::Preload(Preloading { imports, env, user: setup.user_of("").user });
        process.control.send(order, &[]).await?;
        let mut log = Log::new(1 << 10);
        let report = tokio::select! {
            report = tokio::time::timeout(IMPORT_TIMEOUT, process.control.report()) => report.ok().flatten(),
            never = output.follow(&mut log) => match never {},
        };
        output.drain(&mut log);
        let obstacle = match report {
            Some((Report::Loaded { obstacle: Some(obstacle), .. }, _)) => obstacle,
            // Printed output belongs in the log of each action that imports the packages.
            Some(_) if !log.finish().is_empty() => "their import prints".into(),
            Some((Report::Loaded { modules, .. }, _)) => {
                let (process, parent) = (process.into(), Some(Arc::clone(self)));
                return Ok(Arc::new(Self { process, modules, parent, spare: Mutex::default() }));
            }
            _ => "their import does not finish".into(),
        };
        Err(LaunchError::Refused(obstacle))
    }
}

impl Entry {
    fn is_within(&self, wanted: &WantedPackages) -> bool {
        self.namespace == wanted.namespace && self.packages.is_subset(&wanted.packages)
    }

    fn ready(&self) -> Option<&Arc<Base>> {
        self.base.get()?.as_ref()
    }

    fn holds_memory(&self) -> bool {
        self.base.get().is_none_or(Option::is_some)
    }

    /// No cell or other base descends from it, and nobody is waiting for it.
    fn is_unused(&self) -> bool {
        Arc::strong_count(&self.base) == 1
            && self.ready().is_none_or(|base| Arc::strong_count(base) == 1)
    }
}

impl Bases {
    /// The base that holds the most of what the action wants. One that holds it all is made if
    /// there is room, which costs the action no more than importing for itself.
    pub(super) async fn find(
        bases: &Mutex<Self>,
        setup: &SandboxSetup,
        root: Arc<Base>,
        wanted: &WantedPackages,
    ) -> Arc<Base> {
        let (nearest, exact) = {
            let mut bases = bases.lock();
            bases.drop_outdated(wanted);
            let nearest = bases.nearest(wanted).unwrap_or(root);
            (nearest, bases.exact(wanted, setup.functions.max_shared_imports))
        };
        let Some(exact) = exact else { return nearest };
        let make = || async {
            let made = nearest.extend(setup, &wanted.scan.imports).await;
            if let Err(error) = &made {
                let names = Vec::from_iter(wanted.packages.iter().map(String::as_str)).join(", ");
                let why = error.to_string().escape_debug().to_string();
                tracing::info!("each action will import {names} for itself: {why}");
            }
            made.ok()
        };
        exact.get_or_init(make).await.clone().filter(|base| base.suits(wanted)).unwrap_or(nearest)
    }

    fn drop_outdated(&mut self, wanted: &WantedPackages) {
        if self.versions != wanted.versions {
            *self = Self { entries: Vec::new(), versions: wanted.versions.clone() };
        }
        self.entries.retain(|entry| entry.ready().is_none_or(|base| base.process.is_alive()));
    }

    fn nearest(&self, wanted: &WantedPackages) -> Option<Arc<Base>> {
        let subsets = self.entries.iter().filter(|entry| entry.is_within(wanted));
        let usable = subsets.filter(|entry| entry.ready().is_some_and(|base| base.suits(wanted)));
        usable.max_by_key(|entry| entry.packages.len())?.ready().cloned()
    }

    /// The base for exactly these packages. `None` if it is new and there is no room for it.
    fn exact(&mut self, wanted: &WantedPackages, most: usize) -> Option<LazyBase> {
        let last_used = Instant::now();
        let is_exact = |entry: &Entry| entry.is_within(wanted) && entry.packages == wanted.packages;
        if let Some(entry) = self.entries.iter_mut().find(|entry| is_exact(entry)) {
            entry.last_used = last_used;
            return Some(Arc::clone(&entry.base));
        }
        let base = self.make_room(most).then(LazyBase::default)?;
        let (namespace, packages) = (wanted.namespace.clone(), wanted.packages.clone());
        self.entries.push(Entry { namespace, packages, base: Arc::clone(&base), last_used });
        Some(base)
    }

    fn make_room(&mut self, most: usize) -> bool {
        let is_full = self.count() >= most;
        if is_full || self.entries.len() >= MAX_ENTRIES {
            let may_go = |entry: &Entry| entry.is_unused() && entry.holds_memory() == is_full;
            let candidates = self.entries.iter().enumerate().filter(|(_, entry)| may_go(entry));
            let Some((oldest, _)) = candidates.min_by_key(|(_, entry)| entry.last_used) else {
                return false;
            };
            self.entries.swap_remove(oldest);
        }
        true
    }

    pub(super) fn count(&self) -> usize {
        self.entries.iter().filter(|entry| entry.holds_memory()).count()
    }

    /// Ends the bases that nothing has descended from for this long.
    pub(super) fn expire(&mut self, keep_alive: Duration) {
        let now = Instant::now();
        for entry in self.entries.iter_mut().filter(|entry| !entry.is_unused()) {
            entry.last_used = now;
        }
        self.entries.retain(|entry| !entry.is_unused() || now < entry.last_used + keep_alive);
    }
}
