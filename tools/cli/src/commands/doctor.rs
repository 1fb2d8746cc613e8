//! `manx doctor`

use std::fmt::Display;
use std::path::PathBuf;

use faas_config::Config;
use faas_invoke::exposure::{self, Finding};
use faas_storage::Durability;
use manx_host::doctor::Diagnosis;

use super::secret_url;
use crate::client::output;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Judge the machine by the files under DIR
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = super::folder)]
    sysroot: PathBuf,
    /// Also say what this Redis would lose in a crash, and whether it needs a password
    #[arg(long, env = "MANX_REDIS", hide_env_values = true, value_name = "URL")]
    redis: Option<String>,
    /// Also say whether this etcd needs credentials
    #[arg(long, env = "MANX_ETCD", hide_env_values = true, value_name = "URL")]
    etcd: Option<String>,
    /// Take Redis and etcd from this TOML file, unless flags name them
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(serde::Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    machine: &'a Diagnosis,
    #[serde(skip_serializing_if = "Option::is_none")]
    storage: Option<&'a Durability>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    services: &'a [Finding],
}

/// A subject's state and the reason for it, and then the fix if there is one.
fn verdict(subject: &str, state: impl Display, reason: &str, fix: &str) -> Vec<String> {
    let mut lines = vec![format!("{subject:<11}{state:<10}{reason}")];
    lines.extend((!fix.is_empty()).then(|| detail("fix", fix)));
    lines
}

fn detail(label: &str, text: &str) -> String {
    format!("{:11}{label:<10}{text}", "")
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let diagnosis = Diagnosis::of(&options.sysroot);
    let mut config = options.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    config.storage.redis = secret_url(options.redis.as_deref())?.or(config.storage.redis);
    config.cluster.etcd = secret_url(options.etcd.as_deref())?.or(config.cluster.etcd);
    let storage = config.storage.redis.as_ref().map(Durability::of);
    let services = exposure::examine(&config)?;
    let report = Report { machine: &diagnosis, storage: storage.as_ref(), services: &services };
    output::either(options.json, &report, || {
        let mut lines = Vec::new();
        for (name, finding) in diagnosis.findings() {
            lines.extend(verdict(name, finding.tier, &finding.reason, &finding.fix));
            lines.extend(finding.warnings.iter().map(|warning| detail("warning", warning)));
            lines.extend(finding.scenario.iter().map(|command| detail("simulate", command)));
        }
        if let Some(Durability { persistence, reason, fix }) = &storage {
            lines.extend(verdict("storage", persistence, reason, fix));
        }
        for Finding { service, access, reason, fix } in &services {
            lines.extend(verdict(service, access.name(), reason, fix));
        }
        lines
    })
}
