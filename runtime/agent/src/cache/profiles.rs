//! Keeps the sized tiles and the trained forest across restarts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use manx_policy::tiles::forest::{self, Forest};
use manx_policy::tiles::{FunctionTraits, Tile};
use manx_protocol::messages::cache::{Sample, Source};
use manx_types::caches::CacheGeometry;
use manx_types::versioned;
use serde::{Deserialize, Serialize};

use crate::journal::write_json;

const FILE: &str = "tile-profiles.json";
const VERSION: u32 = 1;
const MAX_PROFILES: usize = 4096;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct Sized {
    pub tile: Tile,
    pub source: Source,
    pub traits: FunctionTraits,
    pub geometry: CacheGeometry,
}

#[derive(Debug, Deserialize, Serialize)]
struct Entry {
    /// Rises with each new entry, so that the oldest can be evicted.
    serial: u64,
    #[serde(flatten)]
    sized: Sized,
}

#[derive(Debug, Default, Deserialize, Serialize)]
struct Contents {
    version: u32,
    /// By name and revision.
    functions: BTreeMap<String, Entry>,
    forest: Option<Forest>,
}

#[derive(Debug, Default)]
pub(super) struct Profiles {
    /// `None` if the file is not to be written.
    path: Option<PathBuf>,
    contents: Contents,
    pub problem: Option<String>,
}

fn read(path: &Path) -> io::Result<Contents> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Contents::default()),
        read => read?,
    };
    versioned::parse(&bytes, VERSION).map_err(io::Error::other)
}

impl Profiles {
    /// A file that cannot be read is left as it is.
    pub fn open(folder: &Path) -> Self {
        let path = folder.join(FILE);
        match read(&path) {
            Ok(contents) => Self { path: Some(path), contents, problem: None },
            Err(error) => {
                let path = path.display();
                let problem = format!("tiles are not kept, as {path} cannot be read: {error}");
                Self { problem: Some(problem), ..Self::default() }
            }
        }
    }

    fn save(&mut self) {
        let Some(path) = &self.path else { return };
        self.contents.version = VERSION;
        let failure = write_json(path, &self.contents).err();
        self.problem = failure.map(|error| format!("cannot write {}: {error}", path.display()));
    }

    pub fn get(&self, key: &str, geometry: CacheGeometry) -> Option<Sized> {
        Some(self.contents.functions.get(key)?.sized).filter(|sized| sized.geometry == geometry)
    }

    pub fn insert(&mut self, key: String, sized: Sized) {
        let functions = &mut self.contents.functions;
        let serial = functions.values().map(|entry| entry.serial + 1).max().unwrap_or(0);
        functions.insert(key, Entry { serial, sized });
        if functions.len() > MAX_PROFILES {
            let oldest = functions.values().map(|entry| entry.serial).min();
            functions.retain(|_, entry| Some(entry.serial) != oldest);
        }
        self.save();
    }

    pub fn forest(&self) -> Option<&Forest> {
        self.contents.forest.as_ref()
    }

    pub fn set_forest(&mut self, forest: Forest) -> Result<(), String> {
        self.contents.forest = Some(forest);
        self.save();
        self.problem.clone().map_or(Ok(()), Err)
    }

    /// Training data for the forest. Tiles that the forest itself predicted are left out.
    pub fn samples(&self) -> Vec<Sample> {
        let all = self.contents.functions.values().map(|entry| entry.sized);
        let sample = |sized: Sized| Sample {
            features: forest::features(sized.traits),
            targets: forest::targets(sized.tile, sized.geometry),
        };
        all.filter(|sized| sized.source != Source::Forest).map(sample).collect()
    }
}
