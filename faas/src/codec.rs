//! Compression, on the process's one flow.

use std::sync::OnceLock;

use bytes::Bytes;
use manx_flow::{Error, Flow, Output, Request, Status};
use tokio::sync::oneshot;

/// Above the largest body that any route takes.
const MAX_BYTES: &str = "max_bytes=128M";
/// A response waits for this, so it is zstd's fastest ordinary level.
const QUICK_ZSTD: &str = "quick-zstd";
const STORE_TENANT: u32 = 1;

static FLOW: OnceLock<Flow> = OnceLock::new();

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Coding {
    Gzip,
    Zstd,
}

impl Coding {
    pub(crate) fn named(name: &str) -> Option<Self> {
        let known = [("gzip", Self::Gzip), ("x-gzip", Self::Gzip), ("zstd", Self::Zstd)];
        known.into_iter().find(|it| it.0.eq_ignore_ascii_case(name.trim())).map(|it| it.1)
    }

    pub(crate) fn name(self) -> &'static str {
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

/// Only the first call's settings count.
pub(crate) fn open(settings: &[String]) -> Result<&'static Flow, Error> {
    if let Some(flow) = FLOW.get() {
        return Ok(flow);
    }
    let own = settings.iter().map(String::as_str).chain([MAX_BYTES]);
    let flow = Flow::open(&own.collect::<Vec<_>>())?;
    flow.define(QUICK_ZSTD, &[&["zstd", "level=1"]])?;
    Ok(FLOW.get_or_init(|| flow))
}

async fn through(trace: &str, data: Bytes, max_bytes: usize) -> Result<Bytes, Error> {
    let (sender, result) = oneshot::channel();
    let tell = move |output: &Output<'_>| {
        let _ = sender.send(output.check().map(|()| Bytes::copy_from_slice(output.data())));
    };
    let request = Request { max_bytes: Some(max_bytes), ..Request::default() };
    open(&[])?.find(trace)?.submit_then(data, &request, tell)?;
    result.await.unwrap_or(Err(Error { status: Status::System, text: "it was dropped".into() }))
}

/// None unless it saves a tenth, so whatever goes wrong leaves the data plain.
pub(crate) async fn compress(coding: Coding, data: Bytes) -> Option<Bytes> {
    let trace = if coding == Coding::Zstd { QUICK_ZSTD } else { coding.name() };
    let worthwhile_bytes = data.len() - data.len() / 10;
    through(trace, data, worthwhile_bytes).await.ok()
}

pub(crate) async fn expand(coding: Coding, data: Bytes, max_bytes: usize) -> Result<Bytes, Error> {
    through(coding.decoder(), data, max_bytes).await
}

/// On this thread, and as a tenant of its own, so that a flood of bodies cannot refuse it.
pub(crate) fn expand_stored(coding: Coding, data: &[u8]) -> Result<Bytes, Error> {
    let request = Request { tenant: STORE_TENANT, ..Request::default() };
    Ok(Bytes::copy_from_slice(open(&[])?.find(coding.decoder())?.run(data, &request)?.data()))
}
