//! Creating, reading, listing and deleting actions. One in a package is named `package/action`.

use std::sync::Arc;

use bytes::Bytes;
use hyper::{Method, StatusCode};

use super::action_document::{Document, MAX_PUT_BYTES, apply_put};
use super::{Api, Asking};
use crate::entity::action::{Action, Exec};
use crate::entity::deployed::Deployed;
use crate::entity::name::FullName;
use crate::entity::package::Package;
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::invoke::check_sequence;
use crate::store::catalog::Unresolved;

const NOUN: &str = "action";

/// Runs work that takes time in proportion to the code's size away from the I/O threads.
pub(crate) async fn offload<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))
}

async fn show(action: Action, code: Option<Bytes>) -> Result<Response, ApiError> {
    offload(move || message::ok(&Document::new(&action, code.as_deref()))).await
}

impl Api {
    pub(super) async fn route_action(
        &self,
        asking: Asking<'_>,
        name: &str,
    ) -> Result<Response, ApiError> {
        match *asking.method {
            Method::POST => self.invoke(asking, name).await,
            Method::PUT => Box::pin(self.put_action(asking, name)).await,
            Method::GET => Box::pin(self.get_action(&asking, name)).await,
            Method::DELETE => Box::pin(self.delete_action(&asking, name)).await,
            _ => Err(ApiError::wrong_method()),
        }
    }

    /// A name with a slash after it lists a package, unless it is an action's.
    pub(super) async fn route_folder(
        &self,
        asking: Asking<'_>,
        name: &str,
    ) -> Result<Response, ApiError> {
        let is_action =
            asking.is_own() && self.catalog().action(asking.namespace(), name).is_some();
        if is_action || asking.method != Method::GET {
            asking.must_own()?;
            return self.route_action(asking, name).await;
        }
        let package = FullName::new(asking.namespace(), name);
        let provider = self.catalog().open_package(&asking.caller.name, package)?.provider;
        self.list_actions(&asking, self.catalog().actions_in(&provider.header.full_name()))
    }

    /// With the parameters that it inherits.
    pub(super) fn find_action(
        &self,
        asking: &Asking<'_>,
        name: &str,
    ) -> Result<Arc<Deployed>, ApiError> {
        let found = self.catalog().resolve_in(&asking.caller.name, asking.namespace(), name);
        found.map_err(|error| match error {
            Unresolved::NoAction(_) => ApiError::not_found(),
            _ => error.into(),
        })
    }

    /// The action as it is stored, for a write.
    fn own_action(&self, name: &FullName) -> Result<Option<Arc<Deployed>>, ApiError> {
        if let Some((package, _)) = name.name.split_once('/') {
            let missing = || Unresolved::NoPackage(FullName::new(&name.namespace, package));
            let found = self.catalog().get::<Package>(&name.namespace, package);
            if found.ok_or_else(missing)?.binding.is_some() {
                return Err(ApiError::bad_request("Operation not permitted on package binding."));
            }
        }
        Ok(self.catalog().action(&name.namespace, &name.name))
    }

    async fn put_action(&self, asking: Asking<'_>, name: &str) -> Result<Response, ApiError> {
        let catalog = self.catalog();
        let body = asking.body.read("request", MAX_PUT_BYTES).await?;
        let _package_stays = self.package_members.read().await;
        let full_name = FullName::new(&asking.caller.name, name);
        let old = self.own_action(&full_name)?;
        self.check_put(&asking, (NOUN, name), || catalog.action_count())?;
        let was_pure = old.as_ref().is_some_and(|old| old.is_pure);
        let expected = old.as_ref().map(|old| old.revision);
        let max_memory_mib = self.invoker.limits().max_action_memory_mib.get();
        let apply =
            move || apply_put(body, full_name, old.as_ref().map(|old| &old.action), max_memory_mib);
        let (action, code) = offload(apply).await??;
        crate::workflow::check(catalog, &action).map_err(ApiError::bad_request)?;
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

    async fn get_action(&self, asking: &Asking<'_>, name: &str) -> Result<Response, ApiError> {
        let action = self.find_action(asking, name)?.action.clone();
        let code =
            if asking.query.flag("code", true)? { self.code_of(&action).await? } else { None };
        show(action, code).await
    }

    async fn delete_action(&self, asking: &Asking<'_>, name: &str) -> Result<Response, ApiError> {
        self.check_noun(&asking.caller.name, name, NOUN)?;
        let deployed = self.own_action(&FullName::new(&asking.caller.name, name))?;
        let deployed = deployed.ok_or_else(ApiError::not_found)?;
        let code = self.code_of(&deployed.action).await?;
        self.remove_action(&deployed).await?;
        show(deployed.action.clone(), code).await
    }

    pub(super) async fn remove_action(&self, deployed: &Deployed) -> Result<(), ApiError> {
        let name = deployed.action.full_name();
        self.catalog().delete(&name, deployed.revision).await?;
        if deployed.is_pure {
            self.invoker.memo.drop_outdated();
        }
        self.invoker.parts.metrics.forget(&name);
        Ok(())
    }

    /// Most recently written first.
    pub(super) fn list_actions(
        &self,
        asking: &Asking<'_>,
        actions: Vec<Arc<Deployed>>,
    ) -> Result<Response, ApiError> {
        let actions = actions.iter().collect();
        asking.list("actions", actions, |it| it.revision, |it| Document::brief(&it.action))
    }

    async fn code_of(&self, action: &Action) -> Result<Option<Bytes>, ApiError> {
        match &action.exec {
            Exec::Program(program) => Ok(Some(self.code.code(&program.code).await?)),
            Exec::Sequence(_) => Ok(None),
        }
    }
}
