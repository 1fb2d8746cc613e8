//! Sees every invocation that an earlier server accepted through to a record.

use std::sync::Arc;

use faas_store::StoreError;
use faas_store::records::Unfinished;

use super::Invoker;
use crate::executor::Origin;
use crate::journal::Journal;
use crate::request::Request;

const INTERRUPTED: &str =
    "The node stopped after this invocation may have started, so it was not run again.";
const REMOVED: &str = "Action could not be found or may have been deleted.";

impl Invoker {
    /// Runs those that are known not to have started and those that resume, and gives the rest an
    /// error record. Call it once, before any new invocation.
    pub async fn recover(self: &Arc<Self>, unfinished: Vec<Unfinished>) -> Result<(), StoreError> {
        let resuming = unfinished.iter().filter(|it| it.resumes.is_some());
        self.executor.commits.start(resuming.map(|it| it.id.to_string()).collect());
        let (mut restarts, mut abandoned) = (Vec::new(), Vec::new());
        for Unfinished { id, namespace, name, restart, resumes } in unfinished {
            let restart = restart.and_then(|(slot, payload)| {
                Some((Some(self.parts.marks.reclaim(slot, id.serial)?), payload, Origin::Plain))
            });
            let resumed = resumes.map(|(payload, done)| {
                (None, payload, Origin::Resumable(Journal::new(id, done).into()))
            });
            let action = self.parts.action_named(&namespace, &name);
            match (restart.or(resumed), self.parts.catalog.namespace(&namespace).zip(action)) {
                (None, _) => abandoned.push((id, INTERRUPTED)),
                (_, None) => abandoned.push((id, REMOVED)),
                (Some((None, ..)), Some((_, action)))
                    if self.parts.workflows.of(&action).is_err() =>
                {
                    abandoned.push((id, INTERRUPTED));
                }
                (Some((mark, payload, origin)), Some((namespace, action))) => {
                    restarts.push((id, Request::placed(namespace, action, payload), mark, origin));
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
        for (id, request, mark, origin) in restarts {
            let permit = self.admission.readmit(&request);
            drop(self.start(id, request, permit, mark.unwrap_or_default(), origin).stored());
        }
        Ok(())
    }
}
