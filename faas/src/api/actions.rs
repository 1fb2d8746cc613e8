//! Creating, reading, listing and deleting actions.

use std::cmp::Reverse;
use std::sync::Arc;

use bytes::Bytes;
use hyper::{Method, StatusCode};

use super::action_document::{Document, MAX_PUT_BYTES, apply_put};
use super::error::ApiError;
use super::message::{self, Response};
use super::{Api, Asking, namespaces};
use crate::entity::action::{Action, Deployed, Exec};
use crate::entity::name::FullName;
use crate::invoke::check_sequence;

/// Runs work that takes time in proportion to the code's size away from the I/O threads.
async fn offload<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))
}

async fn show(action: Action, code: Option<Bytes>) -> Result<Response, ApiError> {
    offload(move || message::ok(&Document::new(&action, code.as_deref()))).await
}

impl Api {
    pub(super) fn find_action(
        &self,
        asking: &Asking<'_>,
        name: &str,
    ) -> Result<Arc<Deployed>, ApiError> {
        self.invoker.parts.catalog.action(&asking.caller.name, name).ok_or_else(ApiError::not_found)
    }

    pub(super) async fn put_action(
        &self,
        asking: Asking<'_>,
        name: &str,
    ) -> Result<Response, ApiError> {
        let catalog = &self.invoker.parts.catalog;
        let overwrite = asking.query.flag("overwrite", false)?;
        let body = asking.body.read("request", MAX_PUT_BYTES).await?;
        let old = self.find_action(&asking, name).ok();
        if old.is_some() && !overwrite {
            return Err(ApiError::new(StatusCode::CONFLICT, "resource already exists"));
        }
        if old.is_none() && catalog.action_count() >= self.limits.max_actions.get() {
            return Err(ApiError::new(
                StatusCode::TOO_MANY_REQUESTS,
                "The node is at its max_actions.",
            ));
        }
        let was_pure = old.as_ref().is_some_and(|old| old.is_pure);
        let expected = old.as_ref().map(|old| old.revision);
        let name = FullName { namespace: asking.caller.name.clone(), name: name.to_owned() };
        let max_memory_mib = self.limits.max_action_memory_mib.get();
        let apply =
            move || apply_put(&body, name, old.as_ref().map(|old| &old.action), max_memory_mib);
        let (action, code) = offload(apply).await??;
        if let Exec::Sequence(components) = &action.exec {
            check_sequence(catalog, &action.full_name(), components)?;
        }
        if let Some(code) = &code {
            self.code.put_code(code.clone()).await?;
        }
        catalog.put_action(&action, expected).await?;
        if was_pure {
            self.invoker.memo.drop_outdated();
        }
        let code = if code.is_some() { code } else { self.code_of(&action).await? };
        show(action, code).await
    }

    pub(super) async fn get_action(
        &self,
        asking: &Asking<'_>,
        name: &str,
    ) -> Result<Response, ApiError> {
        let action = self.find_action(asking, name)?.action.clone();
        let code =
            if asking.query.flag("code", true)? { self.code_of(&action).await? } else { None };
        show(action, code).await
    }

    pub(super) async fn delete_action(
        &self,
        asking: &Asking<'_>,
        name: &str,
    ) -> Result<Response, ApiError> {
        let deployed = self.find_action(asking, name)?;
        let code = self.code_of(&deployed.action).await?;
        self.invoker.parts.catalog.delete_action(&deployed).await?;
        if deployed.is_pure {
            self.invoker.memo.drop_outdated();
        }
        self.invoker.parts.metrics.forget(&asking.caller.name, name);
        show(deployed.action.clone(), code).await
    }

    /// Most recently written first.
    pub(super) fn list_actions(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        let page = asking.query.page()?;
        let mut actions = self.invoker.parts.catalog.actions(&asking.caller.name);
        if asking.query.flag("count", false)? {
            return Ok(namespaces::count(
                "actions",
                (actions.len() as u64).saturating_sub(page.skip.into()),
            ));
        }
        actions.sort_unstable_by_key(|deployed| Reverse(deployed.revision));
        let shown = actions.iter().skip(page.skip as usize).take(page.limit as usize);
        Ok(message::ok(
            &shown.map(|deployed| Document::brief(&deployed.action)).collect::<Vec<_>>(),
        ))
    }

    async fn code_of(&self, action: &Action) -> Result<Option<Bytes>, ApiError> {
        match &action.exec {
            Exec::Program(program) => Ok(Some(self.code.code(&program.code).await?)),
            Exec::Sequence(_) => Ok(None),
        }
    }
}
