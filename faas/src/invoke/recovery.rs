//! Sees every invocation that an earlier server accepted through to a record.

use std::sync::Arc;

use super::{Invoker, Request};
use crate::store::StoreError;
use crate::store::records::Unfinished;

const INTERRUPTED: &str =
    "The node stopped after this invocation may have started, so it was not run again.";
const REMOVED: &str = "Action could not be found or may have been deleted.";

impl Invoker {
    /// Runs those that are known not to have started, and gives the rest an error record.
    /// Call it once, before any new invocation.
    pub async fn recover(self: &Arc<Self>, unfinished: Vec<Unfinished>) -> Result<(), StoreError> {
        let (mut restarts, mut abandoned) = (Vec::new(), Vec::new());
        for Unfinished { id, namespace, name, restart } in unfinished {
            let restart = restart.and_then(|(slot, payload)| {
                Some((self.parts.marks.reclaim(slot, id.serial)?, payload))
            });
            let catalog = &self.parts.catalog;
            let foreign = name.strip_prefix('/').and_then(|path| path.split_once('/'));
            let (owner, name) = foreign.unwrap_or((&namespace, &name));
            let action = catalog.resolve_in(&namespace, owner, name).ok();
            match (restart, catalog.namespace(&namespace).zip(action)) {
                (None, _) => abandoned.push((id, INTERRUPTED)),
                (_, None) => abandoned.push((id, REMOVED)),
                (Some((mark, payload)), Some((namespace, action))) => {
                    restarts.push((
                        id,
                        Request { namespace, action, payload, lineage: None },
                        mark,
                    ));
                }
            }
        }
        if !(restarts.is_empty() && abandoned.is_empty()) {
            let (rerun, failed) = (restarts.len(), abandoned.len());
            tracing::info!(
                "recovering invocations: {rerun} will start, and {failed} get an error record"
            );
        }
        self.parts.records.abandon(abandoned).await?;
        self.parts.marks.begin().map_err(|error| StoreError::Failed(error.to_string()))?;
        for (id, request, mark) in restarts {
            let permit = self.admission.readmit(&request);
            drop(self.start(id, request, permit, Some(mark)));
        }
        Ok(())
    }
}
