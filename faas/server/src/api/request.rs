//! A request whose key has been checked, and helpers that all routes share.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use faas_dispatch::callers::HandlerNumber;
use faas_http::body::Body;
use faas_http::response::{self, Response};
use faas_invoke::Invoker;
use faas_store::catalog::Catalog;
use faas_types::name::{self, OWN_NAMESPACE};
use faas_types::namespace::Namespace;
use http::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use serde::Serialize;

use super::auth;
use super::error::{ApiError, ApiResult};
use super::last_invocation::LastInvocation;
use super::query::Query;

pub(super) struct ApiRequest<'a> {
    pub(super) invoker: &'a Arc<Invoker>,
    /// The namespace whose key was sent.
    pub(super) caller: Arc<Namespace>,
    /// The namespace that the path names, unless that is the caller's.
    pub(super) other: Option<Cow<'a, str>>,
    /// The function's handler that sent it, if one did.
    pub(super) handler: Option<HandlerNumber>,
    pub(super) method: &'a Method,
    pub(super) query: Query<'a>,
    pub(super) body: &'a mut Body,
    pub(super) last: &'a mut LastInvocation,
}

impl<'a> ApiRequest<'a> {
    pub(super) fn catalog(&self) -> &'a Catalog {
        &self.invoker.parts.catalog
    }

    /// Takes the namespace from a segment of the path.
    pub(super) fn select_namespace(&mut self, segment: &'a str) -> ApiResult<()> {
        let namespace = decode(segment);
        if namespace != OWN_NAMESPACE && namespace != self.caller.name {
            name::check(&namespace)?;
            self.other = Some(namespace);
        }
        Ok(())
    }

    pub(super) fn namespace(&self) -> &str {
        self.other.as_deref().unwrap_or(&self.caller.name)
    }

    pub(super) fn is_own(&self) -> bool {
        self.other.is_none()
    }

    pub(super) fn must_be(&self, method: &Method) -> ApiResult<()> {
        if self.method == method { Ok(()) } else { Err(ApiError::wrong_method()) }
    }

    pub(super) fn must_own(&self) -> ApiResult<()> {
        self.other.as_deref().map_or(Ok(()), |other| Err(ApiError::forbidden(other)))
    }

    pub(super) fn must_be_operator(&self) -> ApiResult<()> {
        auth::must_be_operator(&self.caller)
    }

    /// Answers with a page of `items`, the highest `order` first, or with their count.
    pub(super) fn list<T, K: Ord, D: Serialize>(
        &self,
        collection: &str,
        mut items: Vec<T>,
        order: impl Fn(&T) -> K,
        describe: impl Fn(T) -> D,
    ) -> ApiResult {
        self.must_be(&Method::GET)?;
        let page = self.query.page()?;
        if self.query.flag("count", false)? {
            return Ok(count(collection, (items.len() as u64).saturating_sub(page.skip.into())));
        }
        items.sort_unstable_by_key(|item| Reverse(order(item)));
        let shown = items.into_iter().skip(page.skip as usize).take(page.limit as usize);
        Ok(response::ok(&Vec::from_iter(shown.map(describe))))
    }
}

/// What a list answers with `?count=true`.
pub(super) fn count(collection: &str, count: u64) -> Response {
    response::ok(&BTreeMap::from([(collection, count)]))
}

fn decode(segment: &str) -> Cow<'_, str> {
    percent_decode_str(segment).decode_utf8_lossy()
}

/// Decodes and checks one segment of a path.
pub(super) fn entity_name(segment: &str) -> ApiResult<Cow<'_, str>> {
    let decoded = decode(segment);
    name::check(&decoded)?;
    Ok(decoded)
}

/// The same for several segments, such as a package and an action.
pub(super) fn entity_path(segments: &[&str]) -> ApiResult<String> {
    let names: Result<Vec<_>, _> = segments.iter().map(|segment| entity_name(segment)).collect();
    Ok(names?.join("/"))
}

/// Runs slow or blocking work away from the I/O threads.
pub(super) async fn offload<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> ApiResult<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))
}
