//! `manx backup`

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result};
use faas_config::find_data_dir;
use faas_store::backup;

use crate::client::output;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The archive. It holds a key and every action's parameters.
    file: PathBuf,
    /// The server's data folder [default: ~/.local/share/manx, or the system service's]
    #[arg(long, env = "MANX_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Leave out the activation records
    #[arg(long, conflicts_with = "restore")]
    no_records: bool,
    /// Fill the data folder from the archive; its server must be stopped
    #[arg(long)]
    restore: bool,
    /// Replace FILE if it exists; with --restore, move what the folder holds aside
    #[arg(long)]
    force: bool,
    /// Print the archive's manifest as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: Options) -> Result<()> {
    let data_dir = options.data_dir.unwrap_or_else(find_data_dir);
    let (file, folder) = (options.file.display(), data_dir.display());
    let progress = |name: &str| {
        if io::stderr().is_terminal() {
            eprintln!("copying {name}");
        }
    };
    if !options.restore {
        let manifest =
            backup::create(&data_dir, &options.file, !options.no_records, options.force, progress)
                .with_context(|| format!("cannot back {folder} up to {file}"))?;
        return output::either(options.json, &manifest, || {
            vec![format!("ok: backed {folder} up to {file}")]
        });
    }
    let (manifest, aside) = backup::restore(&options.file, &data_dir, options.force, progress)
        .with_context(|| format!("cannot restore {file}"))?;
    output::either(options.json, &manifest, || {
        let aside = aside.map(|path| format!("what it held before is in {}", path.display()));
        [format!("ok: restored {folder} from {file}")].into_iter().chain(aside).collect()
    })
}
