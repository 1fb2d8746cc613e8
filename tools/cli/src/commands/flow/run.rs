//! `manx flow run`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use anyhow::{Context, Result, bail, ensure};
use manx_flow::{Flow, Framing, Output, Request, Status, Trace};

use super::show::Report;
use super::{Choice, Opening, input_for};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Frames {
    Tagged,
    Length,
    Http,
}

#[derive(Debug, clap::Args)]
#[command(mut_arg("trace", |trace| trace.required(true)))]
pub struct Options {
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    opening: Opening,
    /// The peer of `send to=NAME`
    #[arg(long, value_name = "NAME=HOST:PORT")]
    connect: Vec<String>,
    /// Take frames from connections to this address, in place of standard input
    #[arg(long, value_name = "ADDR", group = "source")]
    listen: Option<SocketAddr>,
    /// Take packets from this DPDK port, in place of standard input
    #[arg(long, group = "source")]
    port: Option<u16>,
    /// Stop after this many frames or packets
    #[arg(long, requires = "source")]
    count: Option<usize>,
    /// How frames are marked, on every connection
    #[arg(long, value_enum, default_value = "tagged")]
    framing: Frames,
    /// The method, for `rpc-call` and `dispatch`
    #[arg(long)]
    method: Option<String>,
    /// At the end, print the back ends' counts to standard error, as JSON
    #[arg(long)]
    report: bool,
}

impl Options {
    fn framing(&self) -> Framing {
        match self.framing {
            Frames::Tagged => Framing::Tagged,
            Frames::Length => Framing::Length,
            Frames::Http => Framing::Http,
        }
    }
}

/// A message is printed as a line of JSON.
fn print(output: &Output<'_>, as_json: Trace<'_>) -> Result<()> {
    let mut out = io::stdout().lock();
    if output.is_message() {
        let request = Request { is_message: true, ..Request::default() };
        out.write_all(as_json.run(output.data(), &request)?.data())?;
        out.write_all(b"\n")?;
    } else {
        out.write_all(output.data())?;
    }
    Ok(out.flush()?)
}

fn advise(error: manx_flow::Error) -> anyhow::Error {
    let flag = match error.status {
        Status::TooLarge if error.text.contains("limit") => "--max-bytes",
        Status::Invalid if error.text.contains("no key named") => "--key",
        Status::Disconnected if error.text.contains("no ") => "--connect",
        _ => return error.into(),
    };
    anyhow::anyhow!("{error}; see {flag}")
}

fn read_input(limit: u64) -> Result<Vec<u8>> {
    let mut input = Vec::new();
    io::stdin().take(limit + 1).read_to_end(&mut input).context("cannot read standard input")?;
    let fits = input.len() as u64 <= limit;
    ensure!(fits, "the input is over the limit of {limit} bytes; see --max-bytes");
    Ok(input)
}

fn filter(options: &Options, flow: &Flow, trace: Trace<'_>, as_json: Trace<'_>) -> Result<()> {
    let input = read_input(Report::of(flow)?.max_bytes)?;
    let input = input_for(flow, trace, input)?;
    let request = Request {
        is_message: trace.takes_message(),
        method: options.method.as_deref(),
        ..Request::default()
    };
    print(&trace.run(&input, &request).map_err(advise)?, as_json)
}

fn serve(options: &Options, flow: &Flow, trace: Trace<'_>, as_json: Trace<'_>) -> Result<()> {
    if let Some(address) = options.listen {
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let address = listener.local_addr()?;
        trace.serve(listener, options.framing(), 0)?;
        eprintln!("listening on {address}");
    }
    options.port.map(|port| trace.serve_port(port, 0)).transpose()?;
    for output in
        std::iter::from_fn(|| flow.wait(0, None)).take(options.count.unwrap_or(usize::MAX))
    {
        match output.check().map_err(advise).and_then(|()| print(&output, as_json)) {
            Err(error) if error.is::<io::Error>() => return Err(error),
            Err(error) => eprintln!("{error:#}"),
            Ok(()) => {}
        }
    }
    Ok(())
}

pub(super) fn run(options: &Options) -> Result<()> {
    let is_serving = options.listen.is_some() || options.port.is_some();
    // One request that is waited for is never handed to another thread, so nothing is measured.
    let flow = options.opening.open(if is_serving { &[] } else { &["inline_bytes=1G"] })?;
    ensure!(Report::of(&flow)?.workers == 1, super::ONE_WORKER);
    let as_json = flow.find("to-json")?;
    let trace = options.choice.find(&flow)?.context("no trace is named")?;
    for peer in &options.connect {
        let Some((name, address)) = peer.split_once('=') else {
            bail!("--connect takes NAME=HOST:PORT, not `{peer}`");
        };
        let socket =
            TcpStream::connect(address).with_context(|| format!("cannot connect to {address}"))?;
        flow.connect(name, socket, options.framing())?;
    }
    let ended = if is_serving {
        serve(options, &flow, trace, as_json)
    } else {
        filter(options, &flow, trace, as_json)
    };
    if options.report {
        eprintln!("{}", flow.report());
    }
    ended
}
