//! gzip and zstd, through the one instance of libmanxflow that the process has.

use std::sync::OnceLock;

use bytes::Bytes;
use manx_flow::{Error, Flow, Output, Request, Status};
use tokio::sync::oneshot;

/// Above the largest body that any route takes.
const MAX_BYTES: &str = "max_bytes=128M";
/// A trace for zstd's fastest ordinary level, because a response waits for it.
const QUICK_ZSTD: &str = "quick-zstd";
const STORE_TENANT: u32 = 1;

static FLOW: OnceLock<Flow> = OnceLock::new();

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Coding {
    Gzip,
    Zstd,
}

impl Coding {
    pub fn named(name: &str) -> Option<Self> {
        let known = [("gzip", Self::Gzip), ("x-gzip", Self::Gzip), ("zstd", Self::Zstd)];
        known.into_iter().find(|it| it.0.eq_ignore_ascii_case(name.trim())).map(|it| it.1)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
        }
    }

    fn decoder(self) -> &'static str {
        match self {
            Self::Gzip => "gunzip",
            Self::Zstd => "unzstd",
        }
    }
}

/// Opens the library, unless it is open. Only the first call's settings take effect.
pub fn open(settings: &[String]) -> Result<&'static Flow, Error> {
    if let Some(flow) = FLOW.get() {
        return Ok(flow);
    }
    let own = settings.iter().map(String::as_str).chain([MAX_BYTES]);
    let flow = Flow::open(&own.collect::<Vec<_>>())?;
    flow.define(QUICK_ZSTD, &[&["zstd", "level=1"]])?;
    Ok(FLOW.get_or_init(|| flow))
}

async fn run_trace(trace: &str, data: Bytes, max_bytes: usize) -> Result<Bytes, Error> {
    let (sender, result) = oneshot::channel();
    let send_output = move |output: &Output<'_>| {
        let _ = sender.send(output.check().map(|()| Bytes::copy_from_slice(output.data())));
    };
    let request = Request { max_bytes: Some(max_bytes), ..Request::default() };
    open(&[])?.find(trace)?.submit_then(data, &request, send_output)?;
    result.await.unwrap_or(Err(Error { status: Status::System, text: "it was dropped".into() }))
}

/// `None` if compression fails or saves less than a tenth. The caller then uses the data as it is.
pub async fn compress(coding: Coding, data: Bytes) -> Option<Bytes> {
    let trace = if coding == Coding::Zstd { QUICK_ZSTD } else { coding.name() };
    let worthwhile_bytes = data.len() - data.len() / 10;
    run_trace(trace, data, worthwhile_bytes).await.ok()
}

pub async fn expand(coding: Coding, data: Bytes, max_bytes: usize) -> Result<Bytes, Error> {
    run_trace(coding.decoder(), data, max_bytes).await
}

/// Expands an action's stored code on this thread. It is a separate tenant of the library, so that
/// a flood of compressed requests cannot crowd it out.
pub fn expand_stored(coding: Coding, data: &[u8]) -> Result<Bytes, Error> {
    let request = Request { tenant: STORE_TENANT, ..Request::default() };
    Ok(Bytes::copy_from_slice(open(&[])?.find(coding.decoder())?.run(data, &request)?.data()))
}
