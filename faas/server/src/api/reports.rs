//! Reports on the node's functions: the warming plan, and the profiles for `manx model capture`.

use std::collections::BTreeMap;

use faas_http::response;
use faas_invoke::history::Profile;
use faas_types::name::FullName;
use http::Method;
use serde::Serialize;

use super::error::ApiResult;
use super::request::ApiRequest;

#[derive(Serialize)]
struct Profiles {
    cores: usize,
    actions: BTreeMap<String, Profile>,
}

pub(super) fn warming(request: &ApiRequest<'_>) -> ApiResult {
    request.must_be(&Method::GET)?;
    let mut report = request.invoker.warming.lock().clone();
    report.functions.retain(|row| row.namespace == request.caller.name);
    Ok(response::ok(&report))
}

/// Sequences and conductors are left out, because their time is their components'.
pub(super) async fn profiles(request: &ApiRequest<'_>) -> ApiResult {
    request.must_be(&Method::GET)?;
    request.must_be_operator()?;
    let parts = &request.invoker.parts;
    parts.records.flush().await;
    let is_plain = |(name, _): &(FullName, Profile)| {
        let found = parts.catalog.action(&name.namespace, &name.name);
        found.is_some_and(|it| it.is_function())
    };
    let plain = parts.metrics.history.profiles().into_iter().filter(is_plain);
    let actions = plain.map(|(name, profile)| (name.path(), profile)).collect();
    Ok(response::ok(&Profiles { cores: parts.dispatcher.snapshot().await.cores, actions }))
}
