//! `manx status`, `manx reload` and `manx report`: single requests to a running agent.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{anyhow, bail};
use faas_config::find_data_dir;
use manx_protocol::client::{Client, SOCKET_FILE, system_socket};
use manx_protocol::messages::{Reply, Request, Status};

use super::tables;
use crate::client::output;

/// Which agent to ask. With neither flag, the system's comes before an embedded one.
#[derive(Debug, clap::Args)]
pub struct Address {
    /// The agent's socket [default: $MANX_AGENT_SOCKET or /run/manx/agent.sock]
    #[arg(long, global = true, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The data folder of a server, for the agent that it embeds
    #[arg(long, global = true, env = "MANX_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    address: Address,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub struct ReportOptions {
    #[command(flatten)]
    address: Address,
    /// The Primary's name, as `manx status` shows it
    primary: String,
    /// Its recent tail latency, in microseconds
    latency_us: u64,
}

impl Address {
    pub fn at(socket: Option<PathBuf>) -> Self {
        Self { socket, data_dir: None }
    }

    pub fn data_dir(&self) -> PathBuf {
        self.data_dir.clone().unwrap_or_else(find_data_dir)
    }

    pub fn names_a_socket(&self) -> bool {
        self.socket.is_some()
    }

    pub fn connect(&self) -> anyhow::Result<Client> {
        let embedded = self.data_dir().join(SOCKET_FILE);
        let sockets = self
            .socket
            .clone()
            .map_or_else(|| vec![system_socket(), embedded], |socket| vec![socket]);
        let mut refusal = None;
        for socket in &sockets {
            match Client::connect(socket) {
                Ok(client) => return Ok(client),
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::ConnectionRefused
                    ) => {}
                Err(error) => {
                    refusal =
                        refusal.or(Some(anyhow!("cannot connect to {}: {error}", socket.display())))
                }
            }
        }
        let tried: Vec<_> = sockets.iter().map(|socket| socket.display().to_string()).collect();
        Err(refusal.unwrap_or_else(|| {
            anyhow!(
                "no agent answers at {}; start `manx agent` or `manx serve`",
                tried.join(" or ")
            )
        }))
    }
}

pub fn fetch(client: &mut Client) -> anyhow::Result<Box<Status>> {
    match client.ask(Request::Status)? {
        Reply::Status(status) => Ok(status),
        other => bail!("the agent answered {other:?}"),
    }
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let status = fetch(&mut options.address.connect()?)?;
    output::either(options.json, &status, || tables::summary(&status))
}

pub fn reload(address: &Address) -> anyhow::Result<()> {
    address.connect()?.ask(Request::Reload)?;
    Ok(())
}

pub fn report(options: ReportOptions) -> anyhow::Result<()> {
    let ReportOptions { address, primary, latency_us } = options;
    address.connect()?.ask(Request::Report { primary, latency_us })?;
    Ok(())
}
