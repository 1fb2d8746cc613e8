//! Loads the proxy's function, runs its calls, and prints what they logged.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use faas_config::Config;
use faas_dispatch::power::Profiles;
use faas_dispatch::{Call, Context, Dispatcher, Services};
use faas_invoke::{InvokeError, Refusal};
use faas_io::shards::Shards;
use faas_sandbox::kinds::guess_kind;
use faas_sandbox::output::split_line;
use faas_sandbox::{Launcher, archive};
use faas_store::{CodeStore, StoreError};
use faas_types::action::{Action, CodeDigest, Exec, Limits, Program, Revision};
use faas_types::activation::{IdSource, Outcome, Status};
use faas_types::clock;
use faas_types::deployed::Deployed;
use faas_types::namespace::{FIRST_NAMESPACE, Namespace};
use faas_types::pairs::{Pair, Pairs};
use http::StatusCode;
use manx_protocol::cores::CoreAllocator;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::context::NAMESPACE_VARIABLE;
use super::tenancy::Tenancy;
use crate::api::action_document::resolve_kind;
use crate::api::error::{ApiError, ApiResult};

/// The platform around the proxy sets the real limit.
const LONGEST_CALL_MS: u32 = 3_600_000;

#[derive(Clone, Debug)]
pub struct Definition {
    pub name: String,
    /// Guessed from the name and the code if it is `None`.
    pub kind: Option<String>,
    pub code: Bytes,
    pub is_binary: bool,
    pub main: Option<String>,
    pub env: BTreeMap<String, String>,
    pub annotations: Pairs,
}

pub(super) fn namespace_in(env: &BTreeMap<String, String>) -> Option<&str> {
    env.get(NAMESPACE_VARIABLE).map(String::as_str).filter(|name| !name.is_empty())
}

/// Holds the code that was last given to it.
#[derive(Default)]
struct SingleCodeStore(Mutex<Bytes>);

#[async_trait]
impl CodeStore for SingleCodeStore {
    async fn put_code(&self, code: Bytes) -> Result<CodeDigest, StoreError> {
        *self.0.lock() = code.clone();
        Ok(CodeDigest::of(&code))
    }

    async fn code(&self, _: &CodeDigest) -> Result<Bytes, StoreError> {
        Ok(self.0.lock().clone())
    }
}

pub(super) struct Runner {
    dispatcher: Dispatcher,
    code: Arc<SingleCodeStore>,
    ids: IdSource,
    namespace: Arc<Namespace>,
    limits: Limits,
    in_flight: Semaphore,
    tenancy: Option<Arc<Tenancy>>,
    /// The variables that the platform gave the container.
    container_env: BTreeMap<String, String>,
}

impl Runner {
    pub(super) fn new(
        config: &Config,
        launcher: Arc<Launcher>,
        allocator: Arc<dyn CoreAllocator>,
        tenancy: Option<Tenancy>,
        shards: &Shards,
    ) -> Self {
        let tenancy = tenancy.map(Arc::new);
        let storage = tenancy.clone();
        let environment = Box::new(move |call: &Call| {
            let mut env = call.action.action.parameters.init_variables();
            let namespace = namespace_in(&env);
            if let Some(url) = storage.as_ref().and_then(|it| it.variable_for(namespace)) {
                env.entry(faas_storage::URL_VARIABLE.into()).or_insert(url);
            }
            env
        });
        let code = Arc::new(SingleCodeStore::default());
        let profiles = Profiles::new(Arc::clone(&allocator)).into();
        let services = Services {
            launcher,
            code: code.clone(),
            allocator,
            api_address: None,
            environment,
            filters: None,
            unused_memory: None,
            launch_check: Box::new(|_| Ok(())),
        };
        let memory_mib = config.limits.max_action_memory_mib.get();
        Self {
            dispatcher: Dispatcher::start(config, services, profiles, shards),
            code,
            ids: IdSource::new(&config.server.node_name, 0),
            namespace: Namespace { name: FIRST_NAMESPACE.into(), keys: Vec::new() }.into(),
            limits: Limits { timeout_ms: LONGEST_CALL_MS, memory_mib, ..Limits::default() },
            in_flight: Semaphore::new(config.limits.max_in_flight_per_action.get().min(1 << 30)),
            tenancy,
            container_env: config.functions.env.clone(),
        }
    }

    pub(super) fn has_storage(&self) -> bool {
        self.tenancy.is_some()
    }

    /// The environment that the function is imported with.
    pub(super) fn env_of(&self, definition: &Definition) -> BTreeMap<String, String> {
        self.container_env.clone().into_iter().chain(definition.env.clone()).collect()
    }

    /// Imports the function. If that fails, the outcome says why.
    pub(super) async fn load(&self, definition: Definition) -> ApiResult<(Arc<Deployed>, Outcome)> {
        let Definition { name, kind, code, is_binary, main, mut env, annotations } = definition;
        if let Some(namespace) = self.container_env.get(NAMESPACE_VARIABLE) {
            env.entry(NAMESPACE_VARIABLE.into()).or_insert(namespace.clone());
        }
        if let Some(tenancy) = &self.tenancy {
            let refuse = |gap| ApiError::new(StatusCode::BAD_GATEWAY, gap);
            tenancy.admit(namespace_in(&env)).await.map_err(refuse)?;
        }
        let kind = resolve_kind(kind.unwrap_or_else(|| guess_kind(&name, &code).into()))?;
        let digest = self.code.put_code(code.clone()).await?;
        let program = Program { kind, code: digest, binary: is_binary, main };
        if program.is_zip(&code) {
            archive::check(&code, program.runtime())?;
        }
        let variables =
            env.iter().map(|(name, value)| Pair { init: true, ..Pair::new(name, value) });
        let action = Action {
            namespace: FIRST_NAMESPACE.into(),
            name,
            version: "0.0.1".into(),
            publish: false,
            exec: Exec::Program(program),
            parameters: Vec::from_iter(variables).into(),
            annotations,
            limits: self.limits,
            updated_epoch_ms: clock::epoch_ms(),
        };
        crate::api::action_document::check_pairs(&action)?;
        let function = Arc::new(Deployed::new(action, Revision::default()));
        let outcome = self.dispatcher.warm(self.call(&function, Bytes::new())).await;
        Ok((function, outcome))
    }

    /// The call is ended at `deadline_epoch_ms`.
    pub(super) async fn run(
        &self,
        function: &Arc<Deployed>,
        payload: Bytes,
        variables: Bytes,
        deadline_epoch_ms: Option<u64>,
    ) -> ApiResult<Outcome> {
        let full = |_| InvokeError::Refused(Refusal::Overloaded("max_in_flight_per_action"));
        let _permit = self.in_flight.try_acquire().map_err(full)?;
        let call = Call { variables, ..self.call(function, payload) };
        let cancellation = call.context.cancellation.clone();
        let mut running = std::pin::pin!(self.dispatcher.run(call));
        // A deadline that has already passed is ignored: the clocks disagree, or none was meant.
        let left_ms =
            deadline_epoch_ms.and_then(|deadline| deadline.checked_sub(clock::epoch_ms()));
        let Some(left_ms) = left_ms.filter(|&left| left < LONGEST_CALL_MS.into()) else {
            return Ok(running.await);
        };
        if let Ok(outcome) =
            tokio::time::timeout(Duration::from_millis(left_ms), &mut running).await
        {
            return Ok(outcome);
        }
        self.dispatcher.cancel(&cancellation);
        let logs = running.await.logs;
        Ok(Outcome {
            logs,
            ..Outcome::error(Status::DeveloperError, "The action passed its deadline.")
        })
    }

    fn call(&self, function: &Arc<Deployed>, payload: Bytes) -> Call {
        let deadline = clock::monotonic() + Duration::from_millis(LONGEST_CALL_MS.into());
        let context = Context::new(Arc::clone(&self.namespace), deadline);
        Call::new(self.ids.next(), Arc::clone(function), payload, context)
    }
}

/// Writes one call's lines to the streams that they came from, with no other call's among them.
pub(super) fn print_log(lines: &[String], ending: &str) {
    let mut texts = [String::new(), String::new()];
    for (stream, text) in lines.iter().map(|line| split_line(line)) {
        texts[stream].extend([text, "\n"]);
    }
    let [output, errors] = texts.map(|text| text + ending);
    // Both are held, so that the streams have the calls in the same order.
    let (mut stdout, mut stderr) = (io::stdout().lock(), io::stderr().lock());
    let _ = stdout.write_all(output.as_bytes());
    let _ = stderr.write_all(errors.as_bytes());
}
