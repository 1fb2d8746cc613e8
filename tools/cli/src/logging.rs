//! Where a daemon's log goes, and in what form.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use faas_config::{Log, LogFormat, LogLevel};
use serde::de::{DeserializeOwned, IntoDeserializer, value};
use tracing::Level;

static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct Flags {
    /// text or json [default: text]
    #[arg(long, env = "MANX_LOG_FORMAT", value_name = "FORMAT", value_parser = choice::<LogFormat>)]
    log_format: Option<LogFormat>,
    /// error, warn, info or debug [default: info]
    #[arg(long, env = "MANX_LOG_LEVEL", value_name = "LEVEL", value_parser = choice::<LogLevel>)]
    log_level: Option<LogLevel>,
}

fn choice<T: DeserializeOwned>(text: &str) -> Result<T, value::Error> {
    T::deserialize(text.into_deserializer())
}

/// Reports the error that ends the program.
pub fn report_fatal(error: &anyhow::Error) {
    if IS_JSON.load(Relaxed) {
        tracing::error!("{error:#}");
    } else {
        eprintln!("error: {error:#}");
    }
}

impl Flags {
    /// The flags override `configured`.
    pub fn start(&self, configured: Log) {
        let level = match self.log_level.unwrap_or(configured.level) {
            LogLevel::Error => Level::ERROR,
            LogLevel::Warn => Level::WARN,
            LogLevel::Info => Level::INFO,
            LogLevel::Debug => Level::DEBUG,
        };
        // With the default, a closed standard error would be reported to standard error, and panic.
        let log = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
        let log = log.with_max_level(level);
        match self.log_format.unwrap_or(configured.format) {
            LogFormat::Text => log.with_target(false).init(),
            LogFormat::Json => {
                IS_JSON.store(true, Relaxed);
                log.json().flatten_event(true).init();
            }
        }
    }
}
