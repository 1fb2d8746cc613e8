//! One module for each subcommand.

pub mod action;
mod action_input;
pub mod activation;
pub mod agent;
pub mod batch;
pub mod doctor;
pub mod namespace;
pub mod serve;
pub mod status;
mod tables;
pub mod top;

use std::io;
use std::path::PathBuf;

fn start_logging() {
    // With the default, a closed standard error would be reported to standard error, and panic.
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
}

/// Made absolute, because a journal outlives the working directory.
fn folder(path: &str) -> Result<PathBuf, String> {
    let folder = std::fs::canonicalize(path).map_err(|error| error.to_string())?;
    folder.is_dir().then_some(folder).ok_or("it is not a folder".into())
}

/// Which part of a list to show, and how.
#[derive(Debug, clap::Args)]
pub struct Paging {
    /// Show at most this many (up to 200)
    #[arg(long, short, default_value_t = 30)]
    limit: u32,
    /// Leave out this many first
    #[arg(long, short, default_value_t = 0)]
    skip: u32,
    /// Print the server's JSON
    #[arg(long)]
    json: bool,
}

impl Paging {
    fn query(&self) -> String {
        format!("limit={}&skip={}", self.limit, self.skip)
    }
}
