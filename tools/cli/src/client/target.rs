//! Finds the server and the key: from flags or the environment, a data folder, or `wsk`'s file.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use faas_config::data_dir::{AUTH_FILE, URL_FILE};
use faas_config::{DEFAULT_ADDRESS, find_data_dir};

use super::Client;
use super::trust::Trust;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Target {
    /// The server's address
    #[arg(long, global = true, env = "MANX_APIHOST", value_name = "URL")]
    apihost: Option<String>,
    /// A namespace's key
    #[arg(long, short = 'u', global = true, value_name = "KEY")]
    #[arg(env = "MANX_AUTH", hide_env_values = true)]
    auth: Option<String>,
    /// Take the address and the key from this server's data folder
    #[arg(long, global = true, env = "MANX_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    trust: Trust,
}

#[derive(Debug, Default)]
struct Found {
    host: Option<String>,
    key: Option<String>,
}

impl Target {
    /// For a command that works on a server's files.
    pub fn data_dir(&self) -> PathBuf {
        self.data_dir.clone().unwrap_or_else(find_data_dir)
    }

    /// The server with this data folder, whatever the environment says.
    pub fn in_folder(data_dir: PathBuf) -> Self {
        Self { apihost: None, auth: None, data_dir: Some(data_dir), trust: Trust::default() }
    }

    /// The server was named by its address, and so may be on another host.
    pub fn is_remote(&self) -> bool {
        self.apihost.is_some()
    }

    pub fn connect(&self) -> Result<Client> {
        let data_dir = self.data_dir();
        let local = from_data_dir(&data_dir);
        // The two sources are never mixed, so that one server's key is not sent to another.
        let prefers_wsk = env::var_os("WSK_CONFIG_FILE").is_some() || local.host.is_none();
        let wsk = (self.data_dir.is_none() && prefers_wsk).then(from_wsk_properties).flatten();
        let is_for_folder = self.data_dir.is_some() || (wsk.is_none() && self.auth.is_none());
        let found = wsk.unwrap_or(local);
        let key = self.auth.clone().or(found.key).with_context(|| {
            let path = data_dir.join(AUTH_FILE);
            format!(
                "cannot read a key from {}. Start `manx serve`, or pass --data-dir, or --apihost and --auth",
                path.display()
            )
        })?;
        let host = self.apihost.clone().or(found.host);
        // Another server may have the default address, and must not get this folder's key.
        ensure!(
            host.is_some() || !is_for_folder,
            "the server of {0} is not running. Start it with `manx serve --data-dir {0}`",
            data_dir.display()
        );
        let host = host.unwrap_or_else(|| DEFAULT_ADDRESS.to_owned());
        let tls = host.starts_with("https://").then(|| self.trust.config()).transpose()?;
        let scheme = if host.contains("://") { "" } else { "http://" };
        Ok(Client::new(format!("{scheme}{}", host.trim_end_matches('/')), key.trim(), tls))
    }
}

fn from_data_dir(folder: &Path) -> Found {
    let read = |name| fs::read_to_string(folder.join(name)).ok().map(|text| text.trim().to_owned());
    Found { host: read(URL_FILE), key: read(AUTH_FILE) }
}

fn from_wsk_properties() -> Option<Found> {
    let home = || env::var_os("HOME").map(|home| Path::new(&home).join(".wskprops"));
    let text = fs::read_to_string(env::var_os("WSK_CONFIG_FILE").map(PathBuf::from).or_else(home)?)
        .ok()?;
    Some(in_properties(&text))
}

fn in_properties(text: &str) -> Found {
    let value = |name| {
        let mut pairs =
            text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once('='));
        pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
    };
    // To wsk, a host with no scheme is an HTTPS one.
    let with_scheme =
        |host: String| if host.contains("://") { host } else { format!("https://{host}") };
    Found { host: value("APIHOST").map(with_scheme), key: value("AUTH") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_properties_give_a_host_with_a_scheme_or_none() {
        manx_mutate::text(&["\u{feff}APIHOST = example.org\r\n\r\nAUTH=a:b=\r\n"], |text| {
            let Found { host, key } = in_properties(text);
            assert!(host.iter().all(|it| it.contains("://")));
            host.and(key).is_some()
        });
    }
}
