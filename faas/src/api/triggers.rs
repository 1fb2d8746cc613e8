//! Triggers.

use std::collections::BTreeMap;
use std::sync::Arc;

use hyper::{Method, StatusCode};
use serde::Serialize;
use serde::de::IgnoredAny;

use super::entities::Put;
use super::rules::PathName;
use super::{Api, Asking, invoke};
use crate::entity::action::MAX_PAYLOAD_BYTES;
use crate::entity::header::Header;
use crate::entity::name::FullName;
use crate::entity::pairs::Pairs;
use crate::entity::trigger::{RuleStatus, Trigger};
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::invoke::{InvokeError, Refusal};
use crate::json;

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    header: &'a Header,
    parameters: &'a Pairs,
    limits: NoLimits,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    rules: BTreeMap<String, Link>,
}

#[derive(Serialize)]
struct NoLimits {}

#[derive(Serialize)]
struct Link {
    action: PathName,
    status: RuleStatus,
}

impl Api {
    pub(super) async fn route_trigger(
        &self,
        asking: Asking<'_>,
        name: &str,
    ) -> Result<Response, ApiError> {
        match *asking.method {
            Method::GET => Ok(self.show_trigger(&*self.find::<Trigger>(&asking, name)?)),
            Method::PUT => self.put_trigger(asking, name).await,
            Method::POST => self.fire(asking, name).await,
            Method::DELETE => {
                let trigger = self.find::<Trigger>(&asking, name)?;
                self.catalog().delete(&trigger.header.full_name(), trigger.revision).await?;
                Ok(self.show_trigger(&trigger))
            }
            _ => Err(ApiError::wrong_method()),
        }
    }

    pub(super) fn list_triggers(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        let triggers = self.catalog().list::<Trigger>(&asking.caller.name);
        asking.list("triggers", triggers, |it| it.revision, |it| it.header.clone())
    }

    fn show_trigger(&self, Trigger { header, parameters, .. }: &Trigger) -> Response {
        let rules = self.catalog().rules_of(&header.full_name());
        let links = rules.iter().map(|rule| {
            let link = Link { action: PathName::from(&rule.action), status: rule.status };
            (rule.header.full_name().path(), link)
        });
        message::ok(&Document { header, parameters, limits: NoLimits {}, rules: links.collect() })
    }

    async fn put_trigger(&self, mut asking: Asking<'_>, name: &str) -> Result<Response, ApiError> {
        let Put { old, header, parameters, .. } =
            self.read_put::<Trigger, IgnoredAny>(&mut asking, name).await?;
        let feed = header.annotations.get::<String>("feed").unwrap_or_default();
        if header.annotations.raw("feed").is_some() && FullName::resolve(&feed, name).is_err() {
            return Err(ApiError::bad_request("Feed name is not valid."));
        }
        let parameters = parameters.or_else(|| old.as_ref().map(|old| old.parameters.clone()));
        let schedule = old.as_ref().and_then(|old| old.schedule.clone());
        let trigger = Trigger { header, parameters: parameters.unwrap_or_default(), schedule };
        self.catalog().put(&trigger, old.map(|old| old.revision)).await?;
        Ok(self.show_trigger(&trigger))
    }

    async fn fire(&self, asking: Asking<'_>, name: &str) -> Result<Response, ApiError> {
        let body = asking.body.read("request", MAX_PAYLOAD_BYTES).await?;
        let trigger = self.find::<Trigger>(&asking, name)?;
        let payload = json::object(body, |_| ()).map_err(ApiError::malformed)?;
        if self.lineage_in_transaction(asking.handler, &asking.caller).await.is_some() {
            return Err(InvokeError::from(Refusal::Irrevocable).into());
        }
        let fired = self.invoker.fire(Arc::clone(&asking.caller), trigger, payload).await?;
        Ok(fired.map_or_else(|| message::empty(StatusCode::NO_CONTENT), invoke::accepted))
    }
}
