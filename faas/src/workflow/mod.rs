//! Sequences and compositions, compiled to tables. Nothing here does I/O; `invoke` runs them.
//!
//! ```text
//! annotation → syntax → table → machine ⇄ predictor
//! ```

mod builtin;
pub(crate) mod evaluator;
mod frames;
pub(crate) mod machine;
pub(crate) mod position;
pub(crate) mod predictor;
mod python;
pub mod report;
mod syntax;
pub(crate) mod table;
pub(crate) mod task;
pub(crate) mod timeline;
mod updating;
mod value;

use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use self::predictor::Predictor;
pub(crate) use self::syntax::SyntaxError;
use self::table::Table;
pub use self::updating::PLACEHOLDER;
pub(crate) use self::updating::{check, give_way_to_code};
pub(crate) use self::value::is_same;
use crate::entity::action::{Action, Exec};
use crate::entity::deployed::Deployed;
use crate::entity::source::Instance;

/// The annotation that holds a workflow from the SDK's builder.
pub const DEFINITION_ANNOTATION: &str = "workflow-definition";
pub const SPECULATE_ANNOTATION: &str = "speculate";
pub const WAITS_ANNOTATION: &str = "non-speculative";
pub const RESUME_ANNOTATION: &str = "resume";
/// Set to false, it leaves a Composer deployment to its conductor.
pub(crate) const NATIVE_ANNOTATION: &str = "native-workflow";
const COMPOSER_ANNOTATION: &str = "composerVersion";

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub speculate: bool,
    pub max_ahead: u8,
    pub max_steps: NonZeroUsize,
    pub max_fan_out: usize,
    pub memo_mib: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            speculate: false,
            max_ahead: 12,
            max_steps: const { NonZeroUsize::new(1000).unwrap() },
            max_fan_out: 1000,
            memo_mib: 32,
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Form {
    Sequence,
    /// Deployed by Composer. Its default parameters join every action's result, as in a conductor.
    Composer,
    /// A definition of version 1, whose tests have Composer's truth.
    Built,
    /// A definition of version 2, as the builder writes it. Its tests mean what they do in Python.
    Python,
}

impl Form {
    /// Whether a test with this result holds.
    fn holds(self, result: &[u8]) -> bool {
        let value = value::member(result, "value");
        if self == Self::Python { python::is_truthy(value) } else { value::is_truthy(value) }
    }

    fn equals(self, found: &[u8], wanted: &[u8]) -> bool {
        let read = |text| serde_json::from_slice::<serde_json::Value>(text).unwrap_or_default();
        if self == Self::Python {
            python::equals(found, wanted)
        } else {
            read(found) == read(wanted)
        }
    }
}

/// One revision of a workflow, and what has been learnt of it.
#[derive(Debug)]
pub(crate) struct Workflow {
    pub(crate) of: Arc<Deployed>,
    pub(crate) form: Form,
    pub(crate) table: Table,
    pub(crate) predictor: Mutex<Predictor>,
    /// When its stages may next be loaded ahead of a run.
    pub(crate) next_warming: Mutex<Duration>,
    evaluator: OnceLock<Arc<Deployed>>,
}

impl Workflow {
    /// What runs its inline functions.
    fn evaluator(&self) -> &Arc<Deployed> {
        self.evaluator.get_or_init(|| evaluator::for_composition(&self.of).into())
    }
}

/// Why a conductor has no table.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum NotNative {
    #[error("it is not a sequence or a composition")]
    Plain,
    #[error("its annotation {NATIVE_ANNOTATION} is false")]
    Declined,
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
}

fn compile(action: &Action) -> Result<(Form, Table), NotNative> {
    let (annotations, owner) = (&action.annotations, action.full_name().namespace);
    if let Exec::Sequence(components) = &action.exec {
        return Ok((Form::Sequence, Table::of(syntax::sequence(components))));
    }
    if let Some(definition) = annotations.raw(DEFINITION_ANNOTATION) {
        let (form, tree) = syntax::definition(definition, &owner)?;
        return Ok((form, Table::of(tree)));
    }
    let tree = annotations.raw("conductor").filter(|_| annotations.is_set(COMPOSER_ANNOTATION));
    let tree = tree.ok_or(NotNative::Plain)?;
    if annotations.raw(NATIVE_ANNOTATION).is_some() && !annotations.is_true(NATIVE_ANNOTATION) {
        return Err(NotNative::Declined);
    }
    Ok((Form::Composer, Table::of(syntax::composition(tree, &owner)?)))
}

/// Values by the revision that they were made for, which go once it is superseded.
#[derive(Debug)]
struct ByRevision<T>(Mutex<FxHashMap<Instance, (Arc<Deployed>, T)>>);

impl<T: Clone> ByRevision<T> {
    fn get_or_make(&self, action: &Arc<Deployed>, make: impl FnOnce() -> T) -> T {
        let mut known = self.0.lock();
        if let Some((_, value)) = known.get(&action.instance()) {
            return value.clone();
        }
        if known.len() == known.capacity() {
            known.retain(|_, (action, _)| !action.is_superseded());
        }
        known.entry(action.instance()).or_insert((Arc::clone(action), make())).1.clone()
    }
}

#[derive(Debug)]
pub(crate) struct Workflows {
    pub(crate) settings: Settings,
    compiled: ByRevision<Result<Arc<Workflow>, NotNative>>,
    filtered: ByRevision<Arc<Deployed>>,
}

impl Workflows {
    pub(crate) fn new(settings: Settings) -> Self {
        Self {
            settings,
            compiled: ByRevision(Mutex::default()),
            filtered: ByRevision(Mutex::default()),
        }
    }

    pub(crate) fn of(&self, action: &Arc<Deployed>) -> Result<Arc<Workflow>, NotNative> {
        if action.is_function() {
            return Err(NotNative::Plain);
        }
        self.compiled.get_or_make(action, || {
            let (form, table) = compile(&action.action)?;
            let (of, predictor) = (Arc::clone(action), Predictor::new(table.sites.len()).into());
            Ok(Workflow {
                of,
                form,
                table,
                predictor,
                next_warming: Mutex::default(),
                evaluator: OnceLock::new(),
            }
            .into())
        })
    }

    /// The workflow, unless the payload is one that its conductor sent to itself.
    pub(crate) fn for_payload(
        &self,
        action: &Arc<Deployed>,
        payload: &[u8],
    ) -> Option<Arc<Workflow>> {
        let workflow = self.of(action).ok()?;
        (workflow.form != Form::Composer || !value::is_continuation(payload)).then_some(workflow)
    }

    /// The same function in handlers of their own, whose side effects can be held back.
    pub(crate) fn filtered(&self, action: &Arc<Deployed>) -> Arc<Deployed> {
        self.filtered.get_or_make(action, || action.filtered().into())
    }
}
