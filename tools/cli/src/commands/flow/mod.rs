//! `manx flow`: traces, on libmanxflow.

mod bench;
mod run;
mod setup;
mod show;

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use manx_flow::{Flow, Trace};

pub(super) use self::bench::records;
pub(super) use self::show::{devices, offloaded};

/// More than the library's default, because a command's input is a whole file.
const MAX_BYTES: &str = "512M";
const ONE_WORKER: &str = "this command is one worker, so `workers` must stay 1";
const MAX_KEY_FILE_BYTES: u64 = 1024;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Put standard input through a trace, to standard output
    Run(run::Options),
    /// Time each stage on each back end, or one trace
    Bench(bench::Options),
    /// Show the back ends and the built-in traces, or check a trace and show its steps
    Show(show::Options),
    /// Write an accel-config configuration for DSA and IAA
    Setup(setup::Options),
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Run(options) => run::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Show(options) => show::run(&options),
        Command::Setup(options) => setup::run(&options),
    }
}

#[derive(Debug, clap::Args)]
struct Opening {
    /// Give every stage that it can do to this back end: software, dsa, iaa, dpdk or kernel
    #[arg(long)]
    backend: Option<String>,
    /// The most that the input, or any stage's output, may be
    #[arg(long, value_name = "SIZE", default_value = MAX_BYTES)]
    max_bytes: String,
    /// Change one of the library's settings
    #[arg(long = "set", value_name = "NAME=VALUE")]
    settings: Vec<String>,
    /// A file with an AES key of 16 or 32 bytes, raw or in hexadecimal
    #[arg(long = "key", value_name = "[NAME=]FILE")]
    keys: Vec<String>,
}

impl Opening {
    fn open(&self, defaults: &[&str]) -> Result<Flow> {
        let mut settings: Vec<_> = defaults.iter().map(ToString::to_string).collect();
        settings.push(format!("max_bytes={}", self.max_bytes));
        settings.extend(self.backend.iter().map(|backend| format!("backend={backend}")));
        settings.extend_from_slice(&self.settings);
        let flow = Flow::open(&settings)?;
        for key in &self.keys {
            let named = key.split_once('=').filter(|_| !Path::new(key).exists());
            let (name, file) = named.unwrap_or(("default", key));
            let stored = read_key(file).and_then(|key| Ok(flow.set_key(None, name, &key)?));
            stored.with_context(|| format!("cannot use the key in {file}"))?;
        }
        Ok(flow)
    }
}

fn read_key(path: &str) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    std::fs::File::open(path)?.take(MAX_KEY_FILE_BYTES).read_to_end(&mut content)?;
    let digits = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content).trim_ascii();
    Ok(hex::decode(digits).ok().filter(|key| key.len() >= 16).unwrap_or(content))
}

#[derive(Debug, clap::Args)]
struct Choice {
    /// A trace file, or the name of a built-in trace such as gzip
    trace: Option<PathBuf>,
    /// Which of the file's traces, if not the first
    #[arg(long, requires = "trace")]
    name: Option<String>,
}

impl Choice {
    /// A built-in name wins over a file, so that `gzip` means the same in every folder.
    fn find<'f>(&self, flow: &'f Flow) -> Result<Option<Trace<'f>>> {
        let Some(path) = &self.trace else { return Ok(None) };
        let first = match flow.find(&path.to_string_lossy()) {
            Ok(trace) => trace,
            Err(_) if path.exists() => flow.load(path)?,
            Err(_) => {
                let names = flow.names().collect::<Vec<_>>().join(", ");
                return Err(anyhow!("{} is not a file, nor one of {names}", path.display()));
            }
        };
        Ok(Some(self.name.as_ref().map_or(Ok(first), |name| flow.find(name))?))
    }
}

/// A trace that takes a message is given JSON.
fn input_for(flow: &Flow, trace: Trace<'_>, input: Vec<u8>) -> Result<Vec<u8>> {
    if !trace.takes_message() {
        return Ok(input);
    }
    let parsing = flow.define("standard input", &[&["parse", "json"]])?;
    let message = parsing.run(&input, &manx_flow::Request::default());
    Ok(message.with_context(|| format!("trace {} takes JSON", trace.name()))?.data().to_vec())
}
