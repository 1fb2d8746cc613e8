//! Compiles each revision of a workflow once, and keeps it until the revision is superseded.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use faas_config::workflows::Settings;
use faas_types::action::{Action, Exec};
use faas_types::annotation_keys::{COMPOSER_ANNOTATION, DEFINITION_ANNOTATION, NATIVE_ANNOTATION};
use faas_types::deployed::Deployed;
use faas_types::source::Instance;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::form::Form;
use super::predictor::Predictor;
use super::syntax::{self, SyntaxError};
use super::table::Table;
use super::{evaluator, value};

/// One revision of a workflow, and what has been learnt of it.
#[derive(Debug)]
pub struct Workflow {
    pub of: Arc<Deployed>,
    pub form: Form,
    pub table: Table,
    pub predictor: Mutex<Predictor>,
    /// When the workflow's stages may next be loaded ahead of a run.
    pub next_warming: Mutex<Duration>,
    evaluator: OnceLock<Arc<Deployed>>,
}

impl Workflow {
    /// What runs its inline functions.
    pub(super) fn evaluator(&self) -> &Arc<Deployed> {
        self.evaluator.get_or_init(|| evaluator::for_composition(&self.of).into())
    }
}

/// Why a conductor has no table.
#[derive(Clone, Debug, thiserror::Error)]
pub enum NotNative {
    #[error("it is not a sequence or a composition")]
    Plain,
    #[error("its annotation {NATIVE_ANNOTATION} is false")]
    Declined,
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
}

fn compile(action: &Action) -> Result<(Form, Table), NotNative> {
    let (annotations, owner) = (&action.annotations, &action.namespace);
    if let Exec::Sequence(components) = &action.exec {
        return Ok((Form::Sequence, Table::of(syntax::sequence(components))));
    }
    if let Some(definition) = annotations.raw(DEFINITION_ANNOTATION) {
        let (form, tree) = syntax::definition(definition, owner)?;
        return Ok((form, Table::of(tree)));
    }
    let tree = annotations.raw("conductor").filter(|_| annotations.is_set(COMPOSER_ANNOTATION));
    let tree = tree.ok_or(NotNative::Plain)?;
    if annotations.raw(NATIVE_ANNOTATION).is_some() && !annotations.is_true(NATIVE_ANNOTATION) {
        return Err(NotNative::Declined);
    }
    Ok((Form::Composer, Table::of(syntax::composition(tree, owner)?)))
}

/// A cache of one value for each revision. Superseded revisions are dropped as it grows.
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
pub struct Workflows {
    pub settings: Settings,
    compiled: ByRevision<Result<Arc<Workflow>, NotNative>>,
    filtered: ByRevision<Arc<Deployed>>,
}

impl Workflows {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            compiled: ByRevision(Mutex::default()),
            filtered: ByRevision(Mutex::default()),
        }
    }

    pub fn of(&self, action: &Arc<Deployed>) -> Result<Arc<Workflow>, NotNative> {
        if action.is_function() {
            return Err(NotNative::Plain);
        }
        self.compiled.get_or_make(action, || {
            let (form, table) = compile(&action.action)?;
            let predictor = Predictor::new(table.sites.len()).into();
            let (next_warming, evaluator) = Default::default();
            let of = Arc::clone(action);
            Ok(Workflow { of, form, table, predictor, next_warming, evaluator }.into())
        })
    }

    /// The workflow, unless the payload is one that its conductor sent to itself.
    pub fn for_payload(&self, action: &Arc<Deployed>, payload: &[u8]) -> Option<Arc<Workflow>> {
        let workflow = self.of(action).ok()?;
        (workflow.form != Form::Composer || !value::is_continuation(payload)).then_some(workflow)
    }

    /// A copy of the function that runs in filtered handlers, whose side effects can be held back.
    pub fn filtered(&self, action: &Arc<Deployed>) -> Arc<Deployed> {
        self.filtered.get_or_make(action, || action.filtered().into())
    }
}
