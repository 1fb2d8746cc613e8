//! Rules.

use hyper::{Method, StatusCode};
use serde::{Deserialize, Serialize};

use super::entities::{Put, parse};
use super::{Api, Asking};
use crate::entity::action::MAX_PAYLOAD_BYTES;
use crate::entity::header::Header;
use crate::entity::name::FullName;
use crate::entity::trigger::{Rule, RuleStatus, Trigger};
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::json;

/// One firing invokes at most this many actions.
const MAX_RULES_PER_TRIGGER: usize = 1000;

#[derive(Deserialize, Serialize)]
pub(super) struct PathName {
    path: String,
    name: String,
}

impl From<&FullName> for PathName {
    fn from(name: &FullName) -> Self {
        let (path, name) = name.path_and_leaf();
        Self { path, name }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a rule's trigger and action must be names")]
enum Reference {
    Text(String),
    Parts(PathName),
}

#[derive(Deserialize)]
struct OwnPut {
    trigger: Option<Reference>,
    action: Option<Reference>,
}

#[derive(Deserialize)]
struct StatusPost {
    status: RuleStatus,
}

#[derive(Serialize)]
struct Document {
    #[serde(flatten)]
    header: Header,
    status: RuleStatus,
    trigger: PathName,
    action: PathName,
}

/// An empty name counts as none.
fn resolve(reference: Option<Reference>, caller: &str) -> Result<Option<FullName>, ApiError> {
    let text = reference.map(|reference| match reference {
        Reference::Text(text) => text,
        Reference::Parts(PathName { path, name }) => format!("/{path}/{name}"),
    });
    let text = text.filter(|text| !text.is_empty());
    Ok(text.map(|text| FullName::resolve(&text, caller)).transpose()?)
}

impl Api {
    pub(super) async fn route_rule(
        &self,
        asking: Asking<'_>,
        name: &str,
    ) -> Result<Response, ApiError> {
        match *asking.method {
            Method::GET => {
                Ok(message::ok(&self.describe_rule(&*self.find::<Rule>(&asking, name)?)))
            }
            Method::PUT => self.put_rule(asking, name).await,
            Method::POST => self.set_rule_status(asking, name).await,
            Method::DELETE => {
                let rule = self.find::<Rule>(&asking, name)?;
                self.catalog().delete(&rule.header.full_name(), rule.revision).await?;
                let status = RuleStatus::Inactive;
                Ok(message::ok(&Document { status, ..self.describe_rule(&rule) }))
            }
            _ => Err(ApiError::wrong_method()),
        }
    }

    pub(super) fn list_rules(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        let rules = self.catalog().list::<Rule>(&asking.caller.name);
        asking.list("rules", rules, |rule| rule.revision, |rule| self.describe_rule(&rule))
    }

    fn has_trigger(&self, rule: &Rule) -> bool {
        self.catalog().get::<Trigger>(&rule.header.namespace, &rule.trigger).is_some()
    }

    fn describe_rule(&self, rule: &Rule) -> Document {
        Document {
            header: rule.header.clone(),
            status: if self.has_trigger(rule) { rule.status } else { RuleStatus::Inactive },
            trigger: PathName { path: rule.header.namespace.clone(), name: rule.trigger.clone() },
            action: PathName::from(&rule.action),
        }
    }

    async fn put_rule(&self, mut asking: Asking<'_>, name: &str) -> Result<Response, ApiError> {
        let Put { old, header, own, .. } = self.read_put::<Rule, OwnPut>(&mut asking, name).await?;
        let (caller, before) = (asking.caller.name.as_str(), old.as_deref());
        let trigger = resolve(own.trigger, caller)?;
        let trigger = trigger.or_else(|| before.map(|old| FullName::new(caller, &old.trigger)));
        let action = resolve(own.action, caller)?.or_else(|| before.map(|old| old.action.clone()));
        let (trigger, action) = trigger.zip(action).ok_or_else(|| {
            ApiError::bad_request("A rule requires a valid trigger and a valid action.")
        })?;
        if trigger.namespace != caller {
            return Err(ApiError::forbidden(&trigger.to_string()));
        }
        if self.catalog().get::<Trigger>(caller, &trigger.name).is_none() {
            let message = format!("The trigger {trigger} does not exist.");
            return Err(ApiError::new(StatusCode::NOT_FOUND, message));
        }
        self.catalog().resolve(caller, &action)?;
        let siblings = self.catalog().rules_of(&trigger);
        if siblings.iter().filter(|rule| rule.header.name != name).count() >= MAX_RULES_PER_TRIGGER
        {
            let message = format!("A trigger may have at most {MAX_RULES_PER_TRIGGER} rules.");
            return Err(ApiError::bad_request(message));
        }
        let status = before.map_or(RuleStatus::Active, |old| old.status);
        let rule = Rule { header, trigger: trigger.name, action, status };
        self.catalog().put(&rule, before.map(|old| old.revision)).await?;
        Ok(message::ok(&self.describe_rule(&rule)))
    }

    async fn set_rule_status(&self, asking: Asking<'_>, name: &str) -> Result<Response, ApiError> {
        let body = asking.body.read("request", MAX_PAYLOAD_BYTES).await?;
        let StatusPost { status } = parse(json::trim(&body))?;
        let old = self.find::<Rule>(&asking, name)?;
        if status == RuleStatus::Active && !self.has_trigger(&old) {
            let message = "Only rules with existing triggers can be activated.";
            return Err(ApiError::new(StatusCode::NOT_FOUND, message));
        }
        let rule = Rule { status, ..Rule::clone(&old) };
        if status != old.status {
            self.catalog().put(&rule, Some(old.revision)).await?;
        }
        Ok(message::ok(&self.describe_rule(&rule)))
    }
}
