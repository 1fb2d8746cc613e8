//! One revision of an action as one namespace runs it, with what every call needs worked out once.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use manx_policy::tiles::Tile;
use serde_json::value::RawValue;

use super::action::{Action, Exec, Isolation, Program, Revision, Runtime, SEQUENCE_KIND, Sharing};
use super::allocator::Allocator;
use super::allotment::{Allotment, Caps};
use super::annotation_keys::*;
use super::name::FullName;
use super::pairs::{Pair, Pairs};
use super::source::{Instance, Source};
use super::traffic::Traffic;
use crate::json::{self, is_same};

#[derive(Clone, Debug)]
pub struct Deployed {
    pub action: Action,
    pub revision: Revision,
    pub source: Arc<Source>,
    /// Set for a conductor: the source of its own runs, between the actions that it names.
    pub conductor_source: Option<Arc<Source>>,
    pub sharing: Sharing,
    pub isolation: Isolation,
    /// Its results depend on its parameters alone, and it has no other effect.
    pub is_pure: bool,
    pub needs_key: bool,
    pub tile: Option<Tile>,
    pub target: Option<Duration>,
    pub caps: Caps,
    pub allocator: Allocator,
    /// `None` leaves the choice to the enclosing workflow, or to the configuration.
    pub speculates: Option<bool>,
    pub resumes: bool,
    pub is_transaction: bool,
    /// The node of a cluster that it asks for.
    pub node: Option<String>,
    /// Its handlers' side effects can be held back.
    pub is_filtered: bool,
    /// For a filtered copy, the action that it was made from.
    pub unfiltered: Option<Arc<Deployed>>,
    /// Its copies share this, except those for a trial.
    pub traffic: Arc<Traffic>,
    waits_for_turn: bool,
    /// Set once a call has been seen to leave files for later ones. Its copies share this.
    keeps_files: Arc<AtomicBool>,
    is_native: bool,
    defaults: Arc<json::Defaults>,
    /// Parameters that a caller may not set.
    finals: HashMap<String, Box<RawValue>>,
}

/// How a namespace reaches an action in a package.
#[derive(Debug)]
pub struct Route<'a> {
    pub namespace: &'a str,
    /// As in [`Source::name`].
    pub name: &'a str,
    pub binding: Option<FullName>,
    pub inherited: Pairs,
}

impl Deployed {
    pub fn new(action: Action, revision: Revision) -> Self {
        let FullName { namespace, name } = &action.full_name();
        let route = Route { namespace, name, binding: None, inherited: Pairs::default() };
        Self::by_route(action, revision, route)
    }

    pub fn by_route(mut action: Action, revision: Revision, route: Route<'_>) -> Self {
        action.parameters = route.inherited.merged(action.parameters);
        let (annotations, path) = (&action.annotations, action.full_name());
        let source = |kind: &str, is_conductor: bool| {
            let mut pairs = vec![Pair::new("kind", &kind), Pair::new("limits", &action.limits)];
            pairs.extend(route.binding.as_ref().map(|name| Pair::new("binding", &name.path())));
            pairs.extend(is_conductor.then(|| Pair::new("conductor", &true)));
            Source::new(route.namespace, route.name, &action.version, &path, &pairs)
        };
        let plain = source(action.exec.kind(), false);
        let (whole, conductor_source) = match action.exec {
            Exec::Program(_)
                if annotations.is_set("conductor") || annotations.is_set(DEFINITION_ANNOTATION) =>
            {
                (source(SEQUENCE_KIND, true), Some(plain.into()))
            }
            _ => (plain, None),
        };
        let is_final = annotations.is_set("final");
        let passed = action.parameters.iter().filter(|pair| !pair.init);
        let fixed = passed.filter(|pair| is_final && pair.value.get() != "null");
        Self {
            revision,
            source: whole.counted_as(path.clone()).into(),
            conductor_source,
            sharing: annotations.get(SHARING_ANNOTATION).unwrap_or_default(),
            isolation: annotations.get(ISOLATION_ANNOTATION).unwrap_or_default(),
            is_pure: annotations.is_true(PURE_ANNOTATION),
            needs_key: annotations.is_set("provide-api-key"),
            tile: annotations.get(TILE_ANNOTATION).filter(|tile: &Tile| tile.is_valid()),
            target: action.target(),
            caps: Caps {
                cores: annotations.number(CORES_ANNOTATION),
                handlers: annotations.number(HANDLERS_ANNOTATION),
            },
            allocator: annotations.get(ALLOCATOR_ANNOTATION).unwrap_or_default(),
            speculates: annotations
                .raw(SPECULATE_ANNOTATION)
                .map(|_| annotations.is_true(SPECULATE_ANNOTATION)),
            resumes: annotations.is_true(RESUME_ANNOTATION),
            is_transaction: annotations.is_true(TRANSACTION_ANNOTATION),
            node: annotations.get(NODE_ANNOTATION),
            is_filtered: false,
            unfiltered: None,
            traffic: Arc::default(),
            keeps_files: Arc::default(),
            waits_for_turn: annotations.is_true(NON_SPECULATIVE_ANNOTATION),
            is_native: matches!(&action.exec, Exec::Program(it) if it.runtime() == Runtime::Native),
            defaults: json::Defaults::new(&action.parameters.to_payload()).into(),
            finals: fixed.map(|pair| (pair.key.clone(), pair.value.clone())).collect(),
            action,
        }
    }

    /// Neither a sequence nor a conductor.
    pub fn is_function(&self) -> bool {
        matches!(self.action.exec, Exec::Program(_)) && self.conductor_source.is_none()
    }

    pub fn may_run_ahead(&self) -> bool {
        self.is_function() && !self.waits_for_turn && !self.is_transaction && !self.keeps_files()
    }

    pub fn keeps_files(&self) -> bool {
        self.keeps_files.load(Ordering::Relaxed)
    }

    pub fn note_kept_files(&self) {
        if !self.keeps_files.swap(true, Ordering::Relaxed) {
            let name = self.action.full_name();
            tracing::info!("{name} will run only in its turn, because its calls share files");
        }
    }

    pub fn filtered(self: &Arc<Self>) -> Self {
        Self {
            source: self.source.following(&self.source).into(),
            is_filtered: true,
            unfiltered: Some(Arc::clone(self)),
            ..Self::clone(self)
        }
    }

    pub fn allotment(&self) -> Allotment {
        Allotment { caps: self.caps, memory_mib: self.action.limits.memory_mib }
    }

    pub fn allotted(&self, Allotment { caps, memory_mib }: Allotment) -> Self {
        let (source, traffic) = (self.source.apart().into(), Arc::default());
        let mut copy = Self { source, caps, traffic, ..self.clone() };
        copy.action.limits.memory_mib = memory_mib;
        copy
    }

    /// A function with this conductor's name, limits and variables, which runs other code.
    pub fn with_program(&self, program: Program) -> Self {
        let source =
            self.conductor_source.as_ref().unwrap_or(&self.source).following(&self.source).into();
        let action = Action { exec: Exec::Program(program), ..self.action.clone() };
        Self {
            action,
            source,
            conductor_source: None,
            is_pure: false,
            is_native: false,
            is_transaction: false,
            target: None,
            speculates: None,
            keeps_files: Arc::default(),
            ..self.clone()
        }
    }

    pub fn instance(&self) -> Instance {
        self.source.instance
    }

    pub fn is_superseded(&self) -> bool {
        self.source.is_superseded()
    }

    pub fn is_final(&self, key: &str) -> bool {
        !self.finals.is_empty() && self.finals.contains_key(key)
    }

    /// Checks its input as a step of a sequence, a workflow or a conductor, which often holds what
    /// the outermost caller sent. Steps pass their parameters on, so a final value may be repeated.
    pub fn check_step_input(&self, input: &[u8]) -> Result<(), String> {
        let mut changed = None;
        if !self.finals.is_empty() {
            json::for_each_member(input, |member| {
                let key = member.key();
                let fixed =
                    std::str::from_utf8(&key).ok().and_then(|key| self.finals.get_key_value(key));
                let differs = fixed.filter(|(_, it)| !is_same(it.get().as_bytes(), member.value));
                changed = changed.or(differs.map(|(key, _)| key));
            });
        }
        let name = &self.source.name;
        changed.map_or(Ok(()), |key| {
            Err(format!("The input of {name} changes its parameter {key:?}, which is final."))
        })
    }

    pub fn defaults_bytes(&self) -> usize {
        self.defaults.size_bytes()
    }

    pub fn with_defaults(&self, payload: Bytes) -> Bytes {
        self.defaults.apply(payload)
    }

    /// A payload as the action's code gets it. Python and Node.js keep the last of a repeated key,
    /// as the server does. Native code is given text, and its parser might keep the first.
    pub fn input(&self, payload: Bytes) -> Bytes {
        if self.is_native { json::without_repeats(payload) } else { payload }
    }
}
