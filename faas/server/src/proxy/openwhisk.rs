//! OpenWhisk's action-container protocol: one `/init`, and then any number of `/run`s at once.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use faas_dispatch::MAX_VARIABLES_BYTES;
use faas_http::body::Body;
use faas_http::head::Head;
use faas_http::response::{self, Response};
use faas_http::service::{HttpService, Peer};
use faas_types::action::MAX_PAYLOAD_BYTES;
use faas_types::activation::Status;
use faas_types::deployed::Deployed;
use faas_types::json;
use faas_types::pairs::Pairs;
use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::{Mutex, OnceCell};

use super::context::{Fields, NAMESPACE_VARIABLE, Variables, given, text};
use super::function::{Definition, Runner, namespace_in, print_log};
use crate::api::action_document::{MAX_PUT_BYTES, decode_base64};
use crate::api::error::{ApiError, ApiResult};

/// OpenWhisk's invoker divides a container's output into activations at this line.
const END_OF_LOG: &str = "XXX_THE_END_OF_A_WHISK_ACTIVATION_XXX\n";
/// A payload, with the defaults that the controller has merged into it.
const MAX_RUN_BYTES: usize = 3 * MAX_PAYLOAD_BYTES;
const OTHER_NAMESPACE: &str = "This container has another namespace's storage.";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Init {
    value: InitValue,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct InitValue {
    name: Option<String>,
    main: Option<String>,
    code: Option<String>,
    binary: Option<bool>,
    env: Option<BTreeMap<String, Box<RawValue>>>,
}

struct Loaded {
    definition: Definition,
    function: Arc<Deployed>,
    /// The environment that it was imported with.
    env: BTreeMap<String, String>,
    variables: OnceLock<Variables>,
    /// Used if `/init` named no namespace: the first namespace that a call names, and the function
    /// as imported again with that namespace's storage.
    named_later: OnceCell<(String, Arc<Deployed>)>,
}

pub(super) struct Container {
    runner: Runner,
    kind: Option<String>,
    annotations: Pairs,
    loading: Mutex<()>,
    loaded: OnceLock<Loaded>,
}

/// OpenWhisk takes an object for an error only if `error` is its one member.
fn refusal(error: ApiError) -> Response {
    response::json(error.status, json::error_object(&error.message))
}

impl HttpService for Container {
    type Session = ();

    async fn answer(&self, head: &Head, body: &mut Body, _: &Peer, (): &mut ()) -> Response {
        match (&head.method, head.path()) {
            (&Method::POST, "/run") => {
                let ran = self.run(body).await;
                ran.inspect_err(|_| print_log(&[], END_OF_LOG)).unwrap_or_else(refusal)
            }
            (&Method::POST, "/init") => Box::pin(self.init(body)).await.unwrap_or_else(refusal),
            (&Method::GET, "/healthz") => response::healthy(),
            (_, "/run" | "/init") => refusal(ApiError::wrong_method()),
            _ => refusal(ApiError::not_found()),
        }
    }
}

impl Container {
    pub(super) fn new(runner: Runner, kind: Option<String>, annotations: Pairs) -> Self {
        Self { runner, kind, annotations, loading: Mutex::default(), loaded: OnceLock::new() }
    }

    async fn init(&self, body: &mut Body) -> ApiResult {
        let body = body.read("request", MAX_PUT_BYTES).await?;
        let _alone = self.loading.lock().await;
        if self.loaded.get().is_some() {
            let message = "Cannot initialize the action more than once.";
            return Err(ApiError::new(StatusCode::FORBIDDEN, message));
        }
        let definition = self.definition(&body).inspect_err(|_| print_log(&[], END_OF_LOG))?;
        let (function, outcome) = self.runner.load(definition.clone()).await.map_err(|error| {
            print_log(&[], END_OF_LOG);
            ApiError { status: StatusCode::BAD_GATEWAY, ..error }
        })?;
        if outcome.status != Status::Success {
            print_log(&outcome.logs, END_OF_LOG);
            return Ok(response::json(StatusCode::BAD_GATEWAY, outcome.result));
        }
        print_log(&outcome.logs, "");
        self.loaded.get_or_init(|| Loaded {
            env: self.runner.env_of(&definition),
            definition,
            function,
            variables: OnceLock::new(),
            named_later: OnceCell::new(),
        });
        Ok(response::json(StatusCode::OK, r#"{"ok":true}"#))
    }

    fn definition(&self, body: &[u8]) -> ApiResult<Definition> {
        let Init { value } =
            serde_json::from_slice(json::trim(body)).map_err(ApiError::malformed)?;
        let missing = || ApiError::new(StatusCode::FORBIDDEN, "Missing main/no code to execute.");
        let code = value.code.filter(|code| !code.trim().is_empty()).ok_or_else(missing)?;
        let is_binary = value.binary.unwrap_or(false);
        let code = if is_binary { decode_base64(&code) } else { Some(code.into_bytes()) };
        let env = value.env.into_iter().flatten().map(|(name, value)| (name, text(&value)));
        Ok(Definition {
            name: value.name.unwrap_or_else(|| "action".into()),
            kind: self.kind.clone(),
            code: code.ok_or_else(|| ApiError::malformed("its binary code is not base64"))?.into(),
            is_binary,
            main: value.main.filter(|main| !main.is_empty()),
            env: env.collect(),
            annotations: self.annotations.clone(),
        })
    }

    /// With storage, a container serves one namespace, since nothing in it could keep two apart.
    async fn function_for<'a>(
        &self,
        loaded: &'a Loaded,
        call: &Fields<'_>,
    ) -> ApiResult<&'a Arc<Deployed>> {
        let named = given(call, "namespace").filter(|_| self.runner.has_storage()).map(text);
        let Some(namespace) = named.filter(|name| !name.is_empty()) else {
            return Ok(loaded.named_later.get().map_or(&loaded.function, |(_, function)| function));
        };
        let import = || async {
            let mut definition = loaded.definition.clone();
            definition.env.insert(NAMESPACE_VARIABLE.into(), namespace.clone());
            let (function, outcome) = Box::pin(self.runner.load(definition)).await?;
            print_log(&outcome.logs, "");
            Ok::<_, ApiError>((namespace.clone(), function))
        };
        let (own, function) = match namespace_in(&loaded.env) {
            Some(own) => (own, &loaded.function),
            None => {
                let (own, function) = loaded.named_later.get_or_try_init(import).await?;
                (own.as_str(), function)
            }
        };
        let refuse = || ApiError::new(StatusCode::FORBIDDEN, OTHER_NAMESPACE);
        (own == namespace).then_some(function).ok_or_else(refuse)
    }

    async fn run(&self, body: &mut Body) -> ApiResult {
        let body = body.read("request", MAX_RUN_BYTES).await?;
        let unready = || ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "No action defined yet.");
        let loaded = self.loaded.get().ok_or_else(unready)?;
        let body = json::object(body, |_| ()).map_err(ApiError::malformed)?;
        let fields = json::members(&body).unwrap_or_default();
        let payload =
            given(&fields, "value").map_or(json::EMPTY, |it| body.slice_ref(it.get().as_bytes()));
        let function = self.function_for(loaded, &fields).await?;
        let variables =
            loaded.variables.get_or_init(|| Variables::new(&fields, &loaded.env)).of(&fields);
        ApiError::check_size("context", variables.len(), MAX_VARIABLES_BYTES)?;
        let deadline = given(&fields, "deadline").and_then(|deadline| text(deadline).parse().ok());
        let outcome = self.runner.run(function, payload, Bytes::from(variables), deadline).await?;
        print_log(&outcome.logs, END_OF_LOG);
        let status = match outcome.status {
            Status::Success | Status::ApplicationError => StatusCode::OK,
            Status::DeveloperError | Status::InternalError => StatusCode::BAD_GATEWAY,
        };
        Ok(response::json(status, outcome.result))
    }
}
