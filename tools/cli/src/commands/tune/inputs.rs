//! The user's sample inputs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use faas_invoke::trials::MAX_BYTES;
use serde_json::value::RawValue;

fn read_one(path: &Path) -> Result<Vec<Box<RawValue>>> {
    let (text, mut inputs) = (manx_model::read_text(path, MAX_BYTES as u64)?, Vec::new());
    for value in serde_json::Deserializer::from_str(&text).into_iter::<Box<RawValue>>() {
        match value? {
            array if array.get().starts_with('[') => {
                inputs.extend(serde_json::from_str::<Vec<Box<RawValue>>>(array.get())?);
            }
            other => inputs.push(other),
        }
    }
    let odd = inputs.iter().position(|input| !input.get().starts_with('{'));
    ensure!(odd.is_none(), "input {} is not a JSON object", odd.unwrap_or(0) + 1);
    ensure!(!inputs.is_empty(), "it has none");
    Ok(inputs)
}

pub(super) fn read(paths: &[PathBuf]) -> Result<Vec<Box<RawValue>>> {
    let each = |path: &PathBuf| {
        read_one(path).with_context(|| format!("cannot take inputs from {}", path.display()))
    };
    Ok(paths.iter().map(each).collect::<Result<Vec<_>>>()?.concat())
}
