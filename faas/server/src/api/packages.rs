//! Packages and bindings.

use std::sync::Arc;

use faas_http::response;
use faas_store::catalog::{Kind, Stored};
use faas_types::header::Header;
use faas_types::name::{self, FullName, OWN_NAMESPACE};
use faas_types::package::{NO_PACKAGE, Package};
use faas_types::pairs::{Pair, Pairs};
use faas_types::resolver::Unresolved;
use http::Method;
use serde::{Deserialize, Serialize};

use super::actions::{Actions, remove};
use super::entities::{Put, check_noun, find, read_put};
use super::error::{ApiError, ApiResult};
use super::request::ApiRequest;

const BINDING_ANNOTATION: &str = "binding";

#[derive(Deserialize)]
struct OwnPut {
    binding: Option<BindingPut>,
}

/// Clients send an empty one for none.
#[derive(Default, Deserialize)]
#[serde(default)]
struct BindingPut {
    namespace: String,
    name: String,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Binding {
    To(FullName),
    /// How a whole document says that there is none.
    Empty {},
    /// How a list says it.
    Flag(bool),
}

#[derive(Serialize)]
struct Document {
    #[serde(flatten)]
    header: Header,
    binding: Binding,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<Pairs>,
    #[serde(flatten)]
    members: Option<Members>,
}

#[derive(Serialize)]
struct Members {
    actions: Vec<Member>,
    feeds: Vec<Member>,
}

#[derive(Serialize)]
struct Member {
    name: String,
    version: String,
    annotations: Pairs,
}

impl Document {
    fn new(package: &Package) -> Self {
        Self {
            header: package.header.clone(),
            binding: package.binding.clone().map_or(Binding::Empty {}, Binding::To),
            parameters: Some(package.parameters.clone()),
            members: None,
        }
    }

    fn brief(package: Arc<Stored<Package>>) -> Self {
        let binding = package.binding.clone().map_or(Binding::Flag(false), Binding::To);
        Self { header: package.header.clone(), binding, parameters: None, members: None }
    }
}

pub(super) async fn route(actions: &Actions, request: ApiRequest<'_>, name: &str) -> ApiResult {
    match *request.method {
        Method::GET => get(&request, name),
        Method::PUT => put(request, name).await,
        Method::DELETE => delete(actions, &request, name).await,
        _ => Err(ApiError::wrong_method()),
    }
}

/// For another namespace it lists only the published packages, and answers 403 if there are none.
pub(super) fn list(request: &ApiRequest<'_>) -> ApiResult {
    let is_visible = |package: &Package| package.is_open_to(&request.caller.name);
    let packages = if request.query.flag("public", false)? && request.is_own() {
        request.catalog().select(is_visible)
    } else {
        let mut all = request.catalog().list::<Package>(request.namespace());
        all.retain(|package| is_visible(package));
        all
    };
    if packages.is_empty() {
        request.must_own()?;
    }
    request.list("packages", packages, |package| package.revision, Document::brief)
}

fn get(request: &ApiRequest<'_>, name: &str) -> ApiResult {
    let catalog = request.catalog();
    if request.is_own() {
        check_noun(request, name, Package::NOUN)?;
    }
    let name = FullName::new(request.namespace(), name);
    let opened = catalog.open_package(&request.caller.name, name)?;
    let mut actions = catalog.actions_in(&opened.provider.header.full_name());
    actions.sort_unstable_by_key(|deployed| std::cmp::Reverse(deployed.revision));
    let members = actions.iter().map(|deployed| Member {
        name: deployed.action.full_name().path_and_leaf().1,
        version: deployed.action.version.clone(),
        annotations: deployed.action.annotations.clone(),
    });
    let (feeds, actions) = members.partition(|it| it.annotations.raw("feed").is_some());
    Ok(response::ok(&Document {
        parameters: Some(opened.parameters()),
        members: Some(Members { actions, feeds }),
        ..Document::new(&opened.named)
    }))
}

async fn put(mut request: ApiRequest<'_>, name: &str) -> ApiResult {
    let catalog = request.catalog();
    if name == NO_PACKAGE {
        return Err(ApiError::bad_request(format!("Package name '{name}' is reserved.")));
    }
    let Put { old, mut header, parameters, own } =
        read_put::<Package, OwnPut>(&mut request, name).await?;
    let binding = match own.binding.filter(|binding| !binding.name.is_empty()) {
        Some(_) if old.as_ref().is_some_and(|old| old.binding.is_none()) => {
            return Err(ApiError::conflict(
                "Resource is a package and cannot be converted into a binding.",
            ));
        }
        Some(binding) => Some(checked_binding(&request, &binding)?),
        None => old.as_ref().and_then(|old| old.binding.clone()),
    };
    let note = binding.iter().map(|binding| Pair::new(BINDING_ANNOTATION, binding));
    let annotations = header.annotations.without(&[BINDING_ANNOTATION.into()]);
    header.annotations = annotations.merged(Vec::from_iter(note).into());
    let parameters = parameters.or_else(|| old.as_ref().map(|old| old.parameters.clone()));
    let package = Package { header, parameters: parameters.unwrap_or_default(), binding };
    catalog.put(&package, old.map(|old| old.revision)).await?;
    Ok(response::ok(&Document::new(&package)))
}

fn checked_binding(request: &ApiRequest<'_>, put: &BindingPut) -> ApiResult<FullName> {
    let caller = request.caller.name.as_str();
    let is_own = put.namespace.is_empty() || put.namespace == OWN_NAMESPACE;
    let target = FullName::new(if is_own { caller } else { &put.namespace }, &put.name);
    name::check(&target.namespace).and(name::check(&target.name))?;
    if target.namespace == caller {
        check_noun(request, &target.name, Package::NOUN)?;
    }
    match request.catalog().open_package(caller, target.clone()) {
        Ok(opened) if opened.named.binding.is_none() => Ok(target),
        Ok(_) => Err(ApiError::bad_request("Cannot bind to another package binding.")),
        Err(error @ Unresolved::Forbidden(_)) => Err(error.into()),
        Err(error) => Err(ApiError::bad_request(format_args!(
            "Binding references a package that does not exist. {error}"
        ))),
    }
}

async fn delete(actions: &Actions, request: &ApiRequest<'_>, name: &str) -> ApiResult {
    let catalog = request.catalog();
    let _alone = actions.package_members.write().await;
    check_noun(request, name, Package::NOUN)?;
    let package = find::<Package>(request, name)?;
    let members = catalog.actions_in(&package.header.full_name());
    if !request.query.flag("force", false)? && !members.is_empty() {
        let noun = if members.len() == 1 { "entity" } else { "entities" };
        return Err(ApiError::conflict(format_args!(
            "Package not empty (contains {} {noun}). Set force param or delete package contents.",
            members.len()
        )));
    }
    for deployed in members {
        remove(request.invoker, &deployed).await?;
    }
    catalog.delete(&package.header.full_name(), package.revision).await?;
    Ok(response::ok(&Document::new(&package)))
}
