//! What the server has learnt of the functions that have targets.

pub mod archive;
pub(crate) mod features;
pub mod report;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use faas_types::action::Exec;
use faas_types::clock;
use faas_types::deployed::Deployed;
use manx_policy::pacing::frequencies::FrequencyTable;
use manx_policy::pacing::history::{History, Observation, Transfer};
use manx_protocol::cores::CoreAllocator;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Past these, the least recently used function goes, and no other kind of machine is taken in.
const MAX_FUNCTIONS: usize = 4096;
const MAX_MACHINES: usize = 8;

/// One function's histories, by kind of machine.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Profile {
    /// The code's digest and entry point. A history starts afresh when they change.
    code: String,
    used_epoch_ms: u64,
    machines: BTreeMap<String, History>,
}

pub(crate) type SharedProfile = Arc<Mutex<Profile>>;

pub struct Profiles {
    allocator: Arc<dyn CoreAllocator>,
    /// By path. This is locked before any profile is.
    functions: Mutex<HashMap<String, SharedProfile>>,
    is_unsaved: AtomicBool,
}

impl Profile {
    pub fn on(&self, machine: &str) -> Option<&History> {
        self.machines.get(machine)
    }

    fn is_known_on(&self, machine: &str) -> bool {
        self.on(machine).is_some_and(History::is_known)
    }
}

fn identify(function: &Deployed) -> (String, String) {
    let code = match &function.action.exec {
        Exec::Program(it) => {
            format!("{} {}", it.code.as_str(), it.main.as_deref().unwrap_or_default())
        }
        Exec::Sequence(_) => String::new(),
    };
    (function.action.full_name().path(), code)
}

fn make_room(functions: &mut HashMap<String, SharedProfile>) {
    if functions.len() >= MAX_FUNCTIONS {
        let oldest = functions.iter().min_by_key(|(_, profile)| profile.lock().used_epoch_ms);
        oldest.map(|(name, _)| name.clone()).and_then(|name| functions.remove(&name));
    }
}

/// How times carry over between two kinds of machine, judged by functions that ran on both.
fn transfer(functions: &HashMap<String, SharedProfile>, [from, to]: [&str; 2]) -> Option<Transfer> {
    let shared = functions.values().filter_map(|profile| {
        let profile = profile.lock();
        let own = |machine| profile.on(machine).filter(|it| it.is_first_hand())?.forecast(None);
        own(from).zip(own(to))
    });
    Transfer::between(&Vec::from_iter(shared))
}

impl Profiles {
    pub fn new(allocator: Arc<dyn CoreAllocator>) -> Self {
        Self { allocator, functions: Mutex::default(), is_unsaved: AtomicBool::new(false) }
    }

    /// `None` unless this server sets frequencies.
    pub fn frequencies(&self) -> Option<Arc<FrequencyTable>> {
        self.allocator.power_info().frequencies
    }

    pub fn has_boost(&self) -> bool {
        self.allocator.power_info().has_boost
    }

    pub fn find(&self, function: &Deployed) -> Option<SharedProfile> {
        let (name, code) = identify(function);
        self.functions.lock().get(&name).filter(|profile| profile.lock().code == code).cloned()
    }

    /// If this kind of machine has not run it, its history is carried over from one that has.
    pub fn open(&self, function: &Deployed, machine: &str) -> SharedProfile {
        let found = self.find(function);
        let functions = &mut *self.functions.lock();
        let profile = found.unwrap_or_else(|| {
            let (name, code) = identify(function);
            functions.remove(&name);
            make_room(functions);
            let profile =
                Profile { code, used_epoch_ms: clock::epoch_ms(), machines: BTreeMap::new() };
            Arc::clone(functions.entry(name).or_insert(Arc::new(profile.into())))
        });
        let unknown = Some(profile.lock()).filter(|it| !it.is_known_on(machine));
        let elsewhere = unknown.map(|it| it.machines.clone()).unwrap_or_default();
        let mut sources = elsewhere.iter().filter(|(_, history)| history.is_first_hand());
        let carried =
            sources.find_map(|(from, it)| Some(transfer(functions, [from, machine])?.apply(it)));
        profile.lock().machines.extend(carried.map(|history| (machine.to_owned(), history)));
        profile
    }

    pub(crate) fn learn(&self, profile: &mut Profile, machine: &str, seen: Observation<'_>) {
        match profile.machines.get_mut(machine) {
            Some(history) => history.learn(seen),
            None => {
                if profile.machines.len() >= MAX_MACHINES {
                    profile.machines.pop_first();
                }
                profile.machines.entry(machine.into()).or_default().learn(seen);
            }
        }
        profile.used_epoch_ms = clock::epoch_ms();
        self.is_unsaved.store(true, Ordering::Relaxed);
    }

    /// Adds the histories that this server lacks. Returns how many functions gained one.
    fn absorb(&self, others: BTreeMap<String, Profile>) -> usize {
        let (functions, mut count) = (&mut *self.functions.lock(), 0);
        for (name, Profile { code, used_epoch_ms, machines }) in others {
            if !functions.contains_key(&name) {
                make_room(functions);
            }
            let empty = Profile { code: code.clone(), used_epoch_ms, machines: BTreeMap::new() };
            let mut own = functions.entry(name).or_insert(Arc::new(empty.into())).lock();
            let mut has_learnt = false;
            for (machine, history) in machines {
                let has_room = own.machines.len() < MAX_MACHINES;
                if own.code == code && has_room && !own.is_known_on(&machine) {
                    own.machines.insert(machine, history);
                    has_learnt = true;
                }
            }
            count += usize::from(has_learnt);
        }
        count
    }
}
