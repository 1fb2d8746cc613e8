//! `manx doctor`

use std::path::PathBuf;

use faas_config::Config;
use faas_invoke::exposure::{self, Finding};
use faas_storage::Durability;
use manx_host::doctor::Diagnosis;

use super::serve::etcd_urls;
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

pub fn run(options: &Options) -> anyhow::Result<()> {
    let diagnosis = Diagnosis::of(&options.sysroot);
    let mut config = options.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    config.storage.redis = super::redis_url(options.redis.as_deref())?.or(config.storage.redis);
    config.cluster.etcd = etcd_urls(options.etcd.as_deref())?.or(config.cluster.etcd);
    let storage = config.storage.redis.as_ref().map(Durability::of);
    let services = exposure::examine(&config)?;
    let report = Report { machine: &diagnosis, storage: storage.as_ref(), services: &services };
    output::either(options.json, &report, || {
        let mut lines = Vec::new();
        for (name, finding) in diagnosis.findings() {
            lines.push(format!("{name:<11}{:<10}{}", finding.tier, finding.reason));
            lines.extend(
                (!finding.fix.is_empty()).then(|| format!("{:11}{:<10}{}", "", "fix", finding.fix)),
            );
            lines.extend(
                finding
                    .warnings
                    .iter()
                    .map(|warning| format!("{:11}{:<10}{warning}", "", "warning")),
            );
            lines.extend(
                finding
                    .scenario
                    .iter()
                    .map(|command| format!("{:11}{:<10}{command}", "", "simulate")),
            );
        }
        if let Some(Durability { persistence, reason, fix }) = &storage {
            lines.push(format!("{:<11}{persistence:<10}{reason}", "storage"));
            lines.extend((!fix.is_empty()).then(|| format!("{:11}{:<10}{fix}", "", "fix")));
        }
        for Finding { service, access, reason, fix } in &services {
            lines.push(format!("{service:<11}{:<10}{reason}", access.name()));
            lines.extend((!fix.is_empty()).then(|| format!("{:11}{:<10}{fix}", "", "fix")));
        }
        lines
    })
}
