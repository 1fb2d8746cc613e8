//! The one place where cells come from.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use faas_config::Config;
use manx_types::CoreId;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::bases::{Base, Bases, WantedPackages};
use super::empty_cell::EmptyCell;
use super::error::LaunchError;
use super::probing::probe;
use super::protection::Protection;
use super::root::Root;
use super::setup::SandboxSetup;

/// The next spare cell is made when the cold start that took the last is over, or after this long.
const SPARE_DELAY: Duration = Duration::from_millis(20);
/// A brief first call has had its reply by this long after its handler started.
const FIRST_CALL: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub struct Launcher {
    pub(super) setup: Arc<SandboxSetup>,
    /// `None` once the node is stopping.
    root: tokio::sync::Mutex<Option<(Root, Arc<Base>)>>,
    bases: Mutex<Bases>,
    cores: Mutex<Vec<CoreId>>,
    pub(super) handler_started: Arc<Notify>,
}

impl Launcher {
    pub async fn start(
        config: &Config,
        scratch: &Path,
        cores: Vec<CoreId>,
    ) -> Result<Self, LaunchError> {
        let (setup, root) = probe(config, scratch).await?;
        let base = Base::root(Arc::clone(&root.process));
        let handler_started = Arc::default();
        prepare_spare(&setup, &base, &handler_started);
        Ok(Self {
            setup,
            handler_started,
            root: Some((root, base)).into(),
            bases: Mutex::default(),
            cores: cores.into(),
        })
    }

    pub fn protection(&self) -> &Protection {
        &self.setup.protection
    }

    /// The cores that new processes are confined to.
    pub fn cores(&self) -> Vec<CoreId> {
        self.cores.lock().clone()
    }

    pub fn set_cores(&self, cores: Vec<CoreId>) {
        *self.cores.lock() = cores;
    }

    /// How many interpreters hold packages for actions to share.
    pub fn shared_imports(&self) -> usize {
        self.bases.lock().count()
    }

    pub fn expire_shared_imports(&self, keep_alive: Duration) {
        self.bases.lock().expire(keep_alive);
    }

    /// Returns once no function process is left.
    pub async fn stop(&self) {
        if let Some((mut root, _)) = self.root.lock().await.take() {
            root.stop().await;
        }
        self.setup.cgroups.iter().for_each(|tree| tree.remove_all());
    }

    pub(super) async fn base_for(
        &self,
        wanted: Option<&WantedPackages>,
    ) -> Result<Arc<Base>, LaunchError> {
        let root = self.root().await?;
        Ok(match wanted {
            Some(wanted) => Bases::find(&self.bases, &self.setup, root, wanted).await,
            None => root,
        })
    }

    pub(super) async fn empty_cell(&self, base: &Arc<Base>) -> Result<EmptyCell, LaunchError> {
        let spare = base.spare.lock().take().filter(EmptyCell::is_alive);
        prepare_spare(&self.setup, base, &self.handler_started);
        match spare {
            Some(spare) => Ok(spare),
            None => EmptyCell::prepare(&self.setup, &base.process).await,
        }
    }

    async fn root(&self) -> Result<Arc<Base>, LaunchError> {
        let mut current = self.root.lock().await;
        let (root, base) =
            current.as_mut().ok_or_else(|| io::Error::other("the node is stopping"))?;
        if !root.process.is_alive() {
            tracing::warn!("the root interpreter has ended; starting another");
            root.stop().await;
            *root = Root::start(&self.setup).await?;
            *base = Base::root(Arc::clone(&root.process));
        }
        Ok(Arc::clone(base))
    }
}

fn prepare_spare(setup: &Arc<SandboxSetup>, base: &Arc<Base>, handler_started: &Arc<Notify>) {
    let (setup, base) = (Arc::clone(setup), Arc::downgrade(base));
    let handler_started = Arc::clone(handler_started);
    tokio::spawn(async move {
        let _ = tokio::time::timeout(SPARE_DELAY, handler_started.notified()).await;
        tokio::time::sleep(FIRST_CALL).await;
        let Some(base) = base.upgrade().filter(|base| base.spare.lock().is_none()) else { return };
        // A cold start that finds no spare meets the same error, and reports it.
        if let Ok(empty) = EmptyCell::prepare(&setup, &base.process).await {
            base.spare.lock().get_or_insert(empty);
        }
    });
}
