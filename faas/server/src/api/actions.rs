//! Creating, reading, listing and deleting actions. One in a package is named `package/action`.

use std::sync::Arc;

use bytes::Bytes;
use faas_http::response;
use faas_invoke::Invoker;
use faas_store::CodeStore;
use faas_store::catalog::Catalog;
use faas_types::action::{Action, Exec};
use faas_types::deployed::Deployed;
use faas_types::name::FullName;
use faas_types::package::Package;
use faas_types::resolver::Unresolved;
use faas_workflow::sequence::check_sequence;
use http::Method;
use tokio::sync::RwLock;

use super::action_document::{Document, MAX_PUT_BYTES, apply_put};
use super::entities::{check_noun, check_put, find_action};
use super::error::{ApiError, ApiResult};
use super::invoke::invoke;
use super::request::{ApiRequest, offload};

const NOUN: &str = "action";

async fn show(action: Action, code: Option<Bytes>) -> ApiResult {
    offload(move || response::ok(&Document::new(&action, code.as_deref()))).await
}

/// Most recently written first.
pub(super) fn list(request: &ApiRequest<'_>, actions: Vec<Arc<Deployed>>) -> ApiResult {
    let actions = actions.iter().collect();
    request.list("actions", actions, |it| it.revision, |it| Document::brief(&it.action))
}

/// The action as it is stored, for a write.
fn own_action(catalog: &Catalog, name: &FullName) -> ApiResult<Option<Arc<Deployed>>> {
    if let Some((package, _)) = name.name.split_once('/') {
        let missing = || Unresolved::NoPackage(FullName::new(&name.namespace, package));
        let found = catalog.get::<Package>(&name.namespace, package);
        if found.ok_or_else(missing)?.binding.is_some() {
            return Err(ApiError::bad_request("Operation not permitted on package binding."));
        }
    }
    Ok(catalog.action(&name.namespace, &name.name))
}

pub(super) async fn remove(invoker: &Invoker, deployed: &Deployed) -> ApiResult<()> {
    let name = deployed.action.full_name();
    invoker.parts.catalog.delete(&name, deployed.revision).await?;
    if deployed.is_pure {
        invoker.executor.functions.memo.drop_outdated();
    }
    invoker.parts.metrics.forget(&name);
    Ok(())
}

pub(super) struct Actions {
    pub(super) code: Arc<dyn CodeStore>,
    /// Deleting a package takes this to write, so that no action enters the package meanwhile.
    pub(super) package_members: RwLock<()>,
}

impl Actions {
    pub(super) async fn route(&self, request: ApiRequest<'_>, name: &str) -> ApiResult {
        match *request.method {
            Method::POST => invoke(request, name).await,
            Method::PUT => Box::pin(self.put(request, name)).await,
            Method::GET => Box::pin(self.get(&request, name)).await,
            Method::DELETE => Box::pin(self.delete(&request, name)).await,
            _ => Err(ApiError::wrong_method()),
        }
    }

    /// A path that ends in a slash lists the package of that name, unless an action has the name.
    pub(super) async fn route_folder(&self, request: ApiRequest<'_>, name: &str) -> ApiResult {
        let is_action =
            request.is_own() && request.catalog().action(request.namespace(), name).is_some();
        if is_action || request.method != Method::GET {
            request.must_own()?;
            return self.route(request, name).await;
        }
        let package = FullName::new(request.namespace(), name);
        let provider = request.catalog().open_package(&request.caller.name, package)?.provider;
        list(&request, request.catalog().actions_in(&provider.header.full_name()))
    }

    async fn put(&self, request: ApiRequest<'_>, name: &str) -> ApiResult {
        let catalog = request.catalog();
        let body = request.body.read("request", MAX_PUT_BYTES).await?;
        let _package_stays = self.package_members.read().await;
        let full_name = FullName::new(&request.caller.name, name);
        let old = own_action(catalog, &full_name)?;
        check_put(&request, (NOUN, name), || catalog.action_count())?;
        let was_pure = old.as_ref().is_some_and(|old| old.is_pure);
        let expected = old.as_ref().map(|old| old.revision);
        let max_memory_mib = request.invoker.admission.limits().max_action_memory_mib.get();
        let apply =
            move || apply_put(body, full_name, old.as_ref().map(|old| &old.action), max_memory_mib);
        let (action, code) = offload(apply).await??;
        faas_workflow::check(catalog, &action).map_err(ApiError::bad_request)?;
        if let Exec::Sequence(components) = &action.exec {
            check_sequence(catalog, &action.full_name(), components)?;
        }
        if let Some(code) = &code {
            self.code.put_code(code.clone()).await?;
        }
        catalog.put_action(&action, expected).await?;
        if was_pure {
            request.invoker.executor.functions.memo.drop_outdated();
        }
        let code = if code.is_some() { code } else { self.code_of(&action).await? };
        show(action, code).await
    }

    async fn get(&self, request: &ApiRequest<'_>, name: &str) -> ApiResult {
        let action = find_action(request, name)?.action.clone();
        let code =
            if request.query.flag("code", true)? { self.code_of(&action).await? } else { None };
        show(action, code).await
    }

    async fn delete(&self, request: &ApiRequest<'_>, name: &str) -> ApiResult {
        check_noun(request, name, NOUN)?;
        let deployed = own_action(request.catalog(), &FullName::new(&request.caller.name, name))?;
        let deployed = deployed.ok_or_else(ApiError::not_found)?;
        let code = self.code_of(&deployed.action).await?;
        remove(request.invoker, &deployed).await?;
        show(deployed.action.clone(), code).await
    }

    async fn code_of(&self, action: &Action) -> ApiResult<Option<Bytes>> {
        match &action.exec {
            Exec::Program(program) => Ok(Some(self.code.code(&program.code).await?)),
            Exec::Sequence(_) => Ok(None),
        }
    }
}
