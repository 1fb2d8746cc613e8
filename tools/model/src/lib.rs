//! A deterministic model of a server, at two levels. `server` moves requests as discrete events.
//! Their running time comes from [`cpu`], whose caches and predictors are fed by a [`stream`].

pub mod arrivals;
pub mod cluster;
pub mod cpu;
pub mod energy;
mod figures;
mod numbers;
pub mod rack;
pub mod report;
pub mod reproduce;
pub mod scenario;
mod server;
mod settings;
mod sheet;
pub mod stream;
pub mod study;
mod workers;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    /// `place` is a file and a line, or a flag.
    #[error("{place}: {problem}")]
    Invalid { place: String, problem: String },
}

impl ModelError {
    fn invalid(place: impl ToString, problem: impl Into<String>) -> Self {
        Self::Invalid { place: place.to_string(), problem: problem.into() }
    }

    fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Read { path: path.to_owned(), cause }
    }
}

/// Reads text as editors save it: in UTF-8, or in UTF-16 with a byte-order mark.
pub fn read_text(path: &Path, limit_bytes: u64) -> Result<String, ModelError> {
    let (mut bytes, failed) = (Vec::new(), ModelError::reading(path));
    let file = std::fs::File::open(path).map_err(&failed)?;
    file.take(limit_bytes + 1).read_to_end(&mut bytes).map_err(&failed)?;
    if bytes.len() as u64 > limit_bytes {
        return Err(failed(io::Error::other(format!("it is over {} MB", limit_bytes >> 20))));
    }
    let wide = |unit: fn([u8; 2]) -> u16| {
        let units = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]]));
        String::from_utf16_lossy(&Vec::from_iter(units))
    };
    let text = match bytes.first_chunk() {
        Some([0xff, 0xfe]) => wide(u16::from_le_bytes),
        Some([0xfe, 0xff]) => wide(u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into(),
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
