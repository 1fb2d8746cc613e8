//! One module for each subcommand.

pub mod action;
mod action_input;
pub mod activation;
pub mod agent;
pub mod alloc;
pub mod backup;
pub mod batch;
pub mod boost;
pub mod cluster;
pub mod config;
pub mod doctor;
mod draft;
mod entity;
pub mod flow;
pub mod job;
pub mod key;
pub mod manual;
pub mod measure;
pub mod model;
pub mod namespace;
pub mod package;
mod packing;
pub mod power;
pub mod proxy;
pub mod replay;
pub mod rule;
pub mod serve;
pub mod status;
mod subject;
mod tables;
pub mod tiles;
pub mod top;
pub mod trial;
pub mod trigger;
pub mod tune;
pub mod warming;
pub mod why;
pub mod workflow;

use std::path::{Path, PathBuf};
use std::str::FromStr;

use indicatif::{ProgressBar, ProgressStyle};

const SYSTEM_CONFIG: &str = "/etc/manx/manx.toml";

/// Redis's or etcd's. It is not parsed by clap, whose errors would print the password.
fn secret_url<T: FromStr>(flag: Option<&str>) -> Result<Option<T>, T::Err> {
    flag.filter(|url| !url.is_empty()).map(str::parse).transpose()
}

/// Made absolute, because a journal outlives the working directory.
fn folder(path: &str) -> Result<PathBuf, String> {
    let folder = std::fs::canonicalize(path).map_err(|error| error.to_string())?;
    folder.is_dir().then_some(folder).ok_or("it is not a folder".into())
}

/// The interpreter that was named, or else a checkout's own, which `make extras` fills.
fn python(named: Option<&Path>) -> PathBuf {
    let own =
        || Some(std::env::current_exe().ok()?.parent()?.with_file_name("venv").join("bin/python"));
    named.map(Into::into).or_else(|| own().filter(|it| it.exists())).unwrap_or("python3".into())
}

/// It shows only on a terminal.
fn progress(length: u64, what: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{bar:30}} {{pos}}/{{len}} {what} {{msg}}"));
    ProgressBar::new(length).with_style(style.expect("the template is valid"))
}

fn positive(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|it: &f64| it.is_finite() && *it > 0.0);
    number.ok_or("it must be a number above 0".into())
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
