//! Packages and bindings.

use std::sync::Arc;

use hyper::Method;
use serde::{Deserialize, Serialize};

use super::entities::Put;
use super::{Api, Asking};
use crate::entity::header::Header;
use crate::entity::name::{self, FullName, OWN_NAMESPACE};
use crate::entity::package::{NO_PACKAGE, Package};
use crate::entity::pairs::{Pair, Pairs};
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::store::catalog::{Kind, Stored, Unresolved};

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

impl Api {
    pub(super) async fn route_package(
        &self,
        asking: Asking<'_>,
        name: &str,
    ) -> Result<Response, ApiError> {
        match *asking.method {
            Method::GET => self.get_package(&asking, name),
            Method::PUT => self.put_package(asking, name).await,
            Method::DELETE => self.delete_package(&asking, name).await,
            _ => Err(ApiError::wrong_method()),
        }
    }

    /// Of another namespace, only the published ones, and 403 if it has none.
    pub(super) fn list_packages(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        let is_visible = |package: &Package| package.is_open_to(&asking.caller.name);
        let packages = if asking.query.flag("public", false)? && asking.is_own() {
            self.catalog().select(is_visible)
        } else {
            let mut all = self.catalog().list::<Package>(asking.namespace());
            all.retain(|package| is_visible(package));
            all
        };
        if packages.is_empty() {
            asking.must_own()?;
        }
        asking.list("packages", packages, |package| package.revision, Document::brief)
    }

    fn get_package(&self, asking: &Asking<'_>, name: &str) -> Result<Response, ApiError> {
        if asking.is_own() {
            self.check_noun(asking.namespace(), name, Package::NOUN)?;
        }
        let name = FullName::new(asking.namespace(), name);
        let opened = self.catalog().open_package(&asking.caller.name, name)?;
        let mut actions = self.catalog().actions_in(&opened.provider.header.full_name());
        actions.sort_unstable_by_key(|deployed| std::cmp::Reverse(deployed.revision));
        let members = actions.iter().map(|deployed| Member {
            name: deployed.action.full_name().path_and_leaf().1,
            version: deployed.action.version.clone(),
            annotations: deployed.action.annotations.clone(),
        });
        let (feeds, actions) = members.partition(|it| it.annotations.raw("feed").is_some());
        Ok(message::ok(&Document {
            parameters: Some(opened.parameters()),
            members: Some(Members { actions, feeds }),
            ..Document::new(&opened.named)
        }))
    }

    async fn put_package(&self, mut asking: Asking<'_>, name: &str) -> Result<Response, ApiError> {
        if name == NO_PACKAGE {
            return Err(ApiError::bad_request(format!("Package name '{name}' is reserved.")));
        }
        let Put { old, mut header, parameters, own } =
            self.read_put::<Package, OwnPut>(&mut asking, name).await?;
        let binding = match own.binding.filter(|binding| !binding.name.is_empty()) {
            Some(_) if old.as_ref().is_some_and(|old| old.binding.is_none()) => {
                return Err(ApiError::conflict(
                    "Resource is a package and cannot be converted into a binding.",
                ));
            }
            Some(binding) => Some(self.checked_binding(&asking.caller.name, &binding)?),
            None => old.as_ref().and_then(|old| old.binding.clone()),
        };
        let note = binding.iter().map(|binding| Pair::new(BINDING_ANNOTATION, binding));
        let annotations = header.annotations.without(&[BINDING_ANNOTATION.into()]);
        header.annotations = annotations.merged(Vec::from_iter(note).into());
        let parameters = parameters.or_else(|| old.as_ref().map(|old| old.parameters.clone()));
        let package = Package { header, parameters: parameters.unwrap_or_default(), binding };
        self.catalog().put(&package, old.map(|old| old.revision)).await?;
        Ok(message::ok(&Document::new(&package)))
    }

    fn checked_binding(&self, caller: &str, put: &BindingPut) -> Result<FullName, ApiError> {
        let is_own = put.namespace.is_empty() || put.namespace == OWN_NAMESPACE;
        let target = FullName::new(if is_own { caller } else { &put.namespace }, &put.name);
        name::check(&target.namespace).and(name::check(&target.name))?;
        if target.namespace == caller {
            self.check_noun(caller, &target.name, Package::NOUN)?;
        }
        match self.catalog().open_package(caller, target.clone()) {
            Ok(opened) if opened.named.binding.is_none() => Ok(target),
            Ok(_) => Err(ApiError::bad_request("Cannot bind to another package binding.")),
            Err(error @ Unresolved::Forbidden(_)) => Err(error.into()),
            Err(error) => Err(ApiError::bad_request(format_args!(
                "Binding references a package that does not exist. {error}"
            ))),
        }
    }

    async fn delete_package(&self, asking: &Asking<'_>, name: &str) -> Result<Response, ApiError> {
        let _alone = self.package_members.write().await;
        self.check_noun(&asking.caller.name, name, Package::NOUN)?;
        let package = self.find::<Package>(asking, name)?;
        let actions = self.catalog().actions_in(&package.header.full_name());
        if !asking.query.flag("force", false)? && !actions.is_empty() {
            let noun = if actions.len() == 1 { "entity" } else { "entities" };
            return Err(ApiError::conflict(format_args!(
                "Package not empty (contains {} {noun}). Set force param or delete package contents.",
                actions.len()
            )));
        }
        for deployed in actions {
            self.remove_action(&deployed).await?;
        }
        self.catalog().delete(&package.header.full_name(), package.revision).await?;
        Ok(message::ok(&Document::new(&package)))
    }
}
