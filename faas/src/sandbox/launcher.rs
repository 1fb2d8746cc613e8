//! The one place where cells come from.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use manx_runtime::cores::CoreId;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::LaunchError;
use super::bases::{Base, Bases, Wish};
use super::cell::Blank;
use super::protection::Protection;
use super::root::Root;
use super::site::Site;
use crate::config::Config;

/// The next spare cell is made when the cold start that took the last is over, or after this long.
const SPARE_DELAY: Duration = Duration::from_millis(20);
/// A brief first call has had its reply by this long after its handler started.
const FIRST_CALL: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub struct Launcher {
    pub(super) site: Arc<Site>,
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
        let (site, root) = Site::survey(config, scratch).await?;
        let base = Base::root(Arc::clone(&root.process));
        let handler_started = Arc::default();
        prepare_spare(&site, &base, &handler_started);
        Ok(Self {
            site,
            handler_started,
            root: Some((root, base)).into(),
            bases: Mutex::default(),
            cores: cores.into(),
        })
    }

    pub fn protection(&self) -> &Protection {
        &self.site.protection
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
        self.site.cgroups.iter().for_each(|tree| tree.remove_all());
    }

    pub(super) async fn base_for(&self, wish: Option<&Wish>) -> Result<Arc<Base>, LaunchError> {
        let root = self.root().await?;
        Ok(match wish {
            Some(wish) => Bases::find(&self.bases, &self.site, root, wish).await,
            None => root,
        })
    }

    pub(super) async fn blank(&self, base: Arc<Base>) -> Result<Blank, LaunchError> {
        let spare = base.spare.lock().take().filter(Blank::is_alive);
        prepare_spare(&self.site, &base, &self.handler_started);
        let mut blank = match spare {
            Some(spare) => spare,
            None => Blank::prepare(&self.site, &base.process).await?,
        };
        blank.base = Some(base);
        Ok(blank)
    }

    async fn root(&self) -> Result<Arc<Base>, LaunchError> {
        let mut current = self.root.lock().await;
        let (root, base) =
            current.as_mut().ok_or_else(|| io::Error::other("the node is stopping"))?;
        if !root.process.is_alive() {
            tracing::warn!("the root interpreter has ended; starting another");
            root.stop().await;
            *root = Root::start(&self.site).await?;
            *base = Base::root(Arc::clone(&root.process));
        }
        Ok(Arc::clone(base))
    }
}

fn prepare_spare(site: &Arc<Site>, base: &Arc<Base>, handler_started: &Arc<Notify>) {
    let (site, base) = (Arc::clone(site), Arc::downgrade(base));
    let handler_started = Arc::clone(handler_started);
    tokio::spawn(async move {
        let _ = tokio::time::timeout(SPARE_DELAY, handler_started.notified()).await;
        tokio::time::sleep(FIRST_CALL).await;
        let Some(base) = base.upgrade().filter(|base| base.spare.lock().is_none()) else { return };
        // A cold start that finds no spare meets the same error, and reports it.
        if let Ok(blank) = Blank::prepare(&site, &base.process).await {
            base.spare.lock().get_or_insert(blank);
        }
    });
}
