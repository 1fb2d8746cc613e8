//! `manx doctor`

use std::path::PathBuf;

use manx_runtime::doctor::Diagnosis;

use crate::client::output;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Judge the machine by the files under DIR
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = super::folder)]
    sysroot: PathBuf,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let diagnosis = Diagnosis::of(&options.sysroot);
    output::either(options.json, &diagnosis, || {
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
        lines
    })
}
