//! `manx doctor`

use std::path::PathBuf;

use manx_faas::storage::Durability;
use manx_host::doctor::Diagnosis;

use crate::client::output;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Judge the machine by the files under DIR
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = super::folder)]
    sysroot: PathBuf,
    /// Also say what this Redis would lose in a crash
    #[arg(long, env = "MANX_REDIS", hide_env_values = true, value_name = "URL")]
    redis: Option<String>,
}

#[derive(serde::Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    machine: &'a Diagnosis,
    #[serde(skip_serializing_if = "Option::is_none")]
    storage: Option<&'a Durability>,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let diagnosis = Diagnosis::of(&options.sysroot);
    let storage = super::redis_url(options.redis.as_deref())?.as_ref().map(Durability::of);
    output::either(options.json, &Report { machine: &diagnosis, storage: storage.as_ref() }, || {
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
        lines
    })
}
