//! Carries the protocol's letters between two incarnations once and in order, over however many
//! connections that takes.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{Notify, mpsc};
use tokio::task::{AbortHandle, spawn_local};

use super::protocol::{Letter, Node};
use super::{Cache, Item};
use crate::cluster::membership::View;
use crate::cluster::wire::{self, Credentials, Lane};

const RETRY: Duration = Duration::from_millis(20);
/// A receiver says how many it has had after this many.
const RECEIPT_EVERY: u64 = 256;
const MAX_WRITE_BYTES: usize = 256 << 10;

#[derive(Default)]
struct Outbox {
    /// Each that has had no receipt, as a frame with its number.
    frames: RefCell<VecDeque<Vec<u8>>>,
    first: Cell<u64>,
    added: Notify,
}

#[derive(Default)]
pub(super) struct Post {
    outboxes: RefCell<HashMap<Node, (Rc<Outbox>, AbortHandle)>>,
    /// How many have come from each node.
    received: RefCell<HashMap<Node, u64>>,
}

impl Outbox {
    /// As much as one write takes, from the frame numbered `next`, which it moves on.
    fn take(&self, next: &mut u64) -> Vec<u8> {
        *next = self.first.get().max(*next);
        let (frames, mut bytes) = (self.frames.borrow(), Vec::new());
        for frame in frames.range(usize::try_from(*next - self.first.get()).unwrap_or(0)..) {
            bytes.extend_from_slice(frame);
            *next += 1;
            if bytes.len() >= MAX_WRITE_BYTES {
                break;
            }
        }
        bytes
    }

    async fn deliver(
        &self,
        credentials: &Credentials,
        address: &str,
        route: (Node, Node),
    ) -> io::Result<()> {
        let (mut reader, mut writer) =
            tokio::io::split(credentials.dial(address, Lane::Cache).await?);
        let write = async {
            let (mut next, mut bytes) = (0, wire::frame(&route));
            loop {
                if bytes.is_empty() {
                    writer.flush().await?;
                    self.added.notified().await;
                }
                writer.write_all(&bytes).await?;
                bytes = self.take(&mut next);
            }
        };
        let read = async {
            loop {
                let count = reader.read_u64_le().await?;
                while self.first.get() < count && self.frames.borrow_mut().pop_front().is_some() {
                    self.first.set(self.first.get() + 1);
                }
            }
        };
        tokio::select! {
            ended = write => ended,
            ended = read => ended,
        }
    }
}

impl Post {
    pub(super) fn send(&self, to: Node, letter: &Letter<Item>) {
        if let Some((outbox, _)) = self.outboxes.borrow().get(&to) {
            let mut frames = outbox.frames.borrow_mut();
            let number = outbox.first.get() + frames.len() as u64;
            frames.push_back(wire::frame(&(number, letter)));
            outbox.added.notify_one();
        }
    }

    pub(super) fn close(&self) {
        self.outboxes.take().into_values().for_each(|(_, task)| task.abort());
        self.received.take();
    }

    pub(super) fn follow(&self, view: &View, own: Node, credentials: &Arc<Credentials>) {
        // A node that has joined since this view may be writing already.
        let is_here =
            |node: Node| node > view.epoch || view.members.iter().any(|it| it.incarnation == node);
        self.received.borrow_mut().retain(|&node, _| is_here(node));
        let mut outboxes = self.outboxes.borrow_mut();
        outboxes
            .iter()
            .filter(|&(&node, _)| !is_here(node))
            .for_each(|(_, (_, task))| task.abort());
        outboxes.retain(|&node, _| is_here(node));
        for member in view.others() {
            let (to, address, credentials) =
                (member.incarnation, member.info.address.clone(), Arc::clone(credentials));
            outboxes.entry(to).or_insert_with(|| {
                let outbox = Rc::<Outbox>::default();
                let sent = Rc::clone(&outbox);
                let task = spawn_local(async move {
                    while sent.deliver(&credentials, &address, (own, to)).await.is_err() {
                        tokio::time::sleep(RETRY).await;
                    }
                });
                (outbox, task.abort_handle())
            });
        }
    }
}

impl Cache {
    pub(super) async fn take_callers(
        self: &Rc<Self>,
        credentials: &Arc<Credentials>,
        mut callers: mpsc::Receiver<std::net::TcpStream>,
    ) {
        while let Some(socket) = callers.recv().await {
            spawn_local(Rc::clone(self).hear(Arc::clone(credentials), socket));
        }
    }

    async fn hear(
        self: Rc<Self>,
        credentials: Arc<Credentials>,
        socket: std::net::TcpStream,
    ) -> io::Result<()> {
        let mut stream = BufReader::new(credentials.admit(socket.try_into()?).await?);
        let (from, to): (Node, Node) = wire::read_frame(&mut stream).await?;
        // The sender tries again, in case this node has only not seen itself join yet.
        while to == self.incarnation.get() {
            let (number, letter): (u64, Letter<Item>) = wire::read_frame(&mut stream).await?;
            let expected = self.post.received.borrow().get(&from).copied().unwrap_or(0);
            if number == expected && to == self.incarnation.get() {
                self.post.received.borrow_mut().insert(from, number + 1);
                self.act(|agent| agent.receive(from, letter));
            }
            if (number + 1) % RECEIPT_EVERY == 0 && number <= expected {
                stream.write_u64_le(number + 1).await?;
                stream.flush().await?;
            }
        }
        Ok(())
    }
}
