//! Serves `GET /metrics` at `agent.metrics_listen`, from a thread of its own.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use manx_protocol::messages::{Reply, Request};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::{Event, Peer, metrics};

const MAX_CONNECTIONS: usize = 16;
const CONNECTION_LIFE: Duration = Duration::from_secs(10);
/// Anyone who can connect can scrape, so scrapes reach the agent's thread at most this often.
const PAGE_LIFE: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Exporter {
    events: Sender<Event>,
    server: Option<Server>,
}

/// Dropping this ends its thread.
#[derive(Debug)]
struct Server {
    address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

/// The metrics as they were last rendered.
struct Page {
    events: Sender<Event>,
    latest: Option<(Instant, Bytes)>,
}

impl Exporter {
    pub fn new(events: Sender<Event>) -> Self {
        Self { events, server: None }
    }

    /// Moves to that address, or stops listening. If it cannot move, it stays where it was.
    pub fn listen(&mut self, address: Option<SocketAddr>) -> Result<(), String> {
        if address != self.server.as_ref().map(|server| server.address) {
            let start = |address| {
                Server::start(address, self.events.clone())
                    .map_err(|error| format!("cannot serve metrics on {address}: {error}"))
            };
            self.server = address.map(start).transpose()?;
        }
        Ok(())
    }
}

impl Server {
    fn start(address: SocketAddr, events: Sender<Event>) -> io::Result<Self> {
        let socket = std::net::TcpListener::bind(address)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        socket.set_nonblocking(true)?;
        let (stop, stopped) = oneshot::channel();
        let page = Arc::new(Mutex::new(Page { events, latest: None }));
        let run = move || {
            runtime.block_on(async {
                let Ok(listener) = TcpListener::from_std(socket) else { return };
                tokio::select! {
                    () = accept(listener, page) => {}
                    _ = stopped => {}
                }
            });
        };
        std::thread::Builder::new().name("agent-metrics".into()).spawn(run)?;
        Ok(Self { address, _stop: stop })
    }
}

async fn accept(listener: TcpListener, page: Arc<Mutex<Page>>) {
    let mut connections = JoinSet::new();
    loop {
        while connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(PAGE_LIFE).await;
            continue;
        };
        let page = Arc::clone(&page);
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(page.lock().respond(&request)))
        });
        let serving =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        connections.spawn(tokio::time::timeout(CONNECTION_LIFE, serving));
    }
}

impl Page {
    fn respond(&mut self, request: &hyper::Request<Incoming>) -> Response<Full<Bytes>> {
        let (status, text) = match (request.uri().path() == "/metrics").then(|| self.text()) {
            Some(Some(text)) => (StatusCode::OK, text),
            Some(None) => (StatusCode::SERVICE_UNAVAILABLE, "The agent is stopping.\n".into()),
            None => (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".into()),
        };
        let mut response = Response::new(Full::new(text));
        *response.status_mut() = status;
        let format = HeaderValue::from_static(prometheus::TEXT_FORMAT);
        response.headers_mut().insert(CONTENT_TYPE, format);
        response
    }

    /// This blocks the thread, which has nothing to do but wait for the same answer.
    fn text(&mut self) -> Option<Bytes> {
        if self.latest.as_ref().is_none_or(|(at, _)| at.elapsed() >= PAGE_LIFE) {
            let (answer, answered) = mpsc::channel();
            let peer = Peer { connection: usize::MAX, pid: 0 };
            self.events.send(Event::Asked(peer, Request::Status.into(), answer)).ok()?;
            let (Reply::Status(status), _) = answered.recv().ok()? else { return None };
            self.latest = Some((Instant::now(), metrics::render(&status).into()));
        }
        self.latest.as_ref().map(|(_, text)| text.clone())
    }
}
