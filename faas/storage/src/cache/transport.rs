//! Carries the protocol's messages between two incarnations once and in order, over however many
//! connections that takes.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use faas_io::framing;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::Notify;
use tokio::task::{AbortHandle, spawn_local};

use super::Item;
use super::protocol::Envelope;
use crate::peers::{Incarnation, OwnIncarnation, Peers, View};
use crate::stream::Stream;

const RETRY: Duration = Duration::from_millis(20);
/// A receiver acknowledges messages in batches of this many.
const ACKNOWLEDGE_EVERY: u64 = 256;
const MAX_WRITE_BYTES: usize = 256 << 10;

#[derive(Default)]
struct Outbox {
    /// The messages that have not been acknowledged, each framed with its sequence number.
    frames: RefCell<VecDeque<Vec<u8>>>,
    /// The sequence number of the first of them.
    first: Cell<u64>,
    added: Notify,
}

#[derive(Default)]
pub(super) struct Transport {
    outboxes: RefCell<HashMap<Incarnation, (Rc<Outbox>, AbortHandle)>>,
    /// How many messages have come from each node.
    received: RefCell<HashMap<Incarnation, u64>>,
}

impl Outbox {
    /// Returns the bytes for one write, from the frame numbered `next` on, and advances `next`.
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
        peers: &dyn Peers,
        address: &str,
        route: (Incarnation, Incarnation),
    ) -> io::Result<()> {
        let (mut reader, mut writer) = tokio::io::split(peers.dial(address).await?);
        let write = async {
            let (mut next, mut bytes) = (0, framing::frame(&route));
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

impl Transport {
    pub(super) fn send(&self, to: Incarnation, envelope: &Envelope<Item>) {
        if let Some((outbox, _)) = self.outboxes.borrow().get(&to) {
            let mut frames = outbox.frames.borrow_mut();
            let number = outbox.first.get() + frames.len() as u64;
            frames.push_back(framing::frame(&(number, envelope)));
            outbox.added.notify_one();
        }
    }

    pub(super) fn close(&self) {
        self.outboxes.take().into_values().for_each(|(_, task)| task.abort());
        self.received.take();
    }

    /// Keeps an outbox, with a task that empties it, for each other member of `view`.
    pub(super) fn follow(&self, view: &View, own: Incarnation, peers: &Arc<dyn Peers>) {
        // A node that has joined since this view may be sending already.
        let is_here = |node: Incarnation| {
            node > view.epoch || view.members.iter().any(|it| it.incarnation == node)
        };
        self.received.borrow_mut().retain(|&node, _| is_here(node));
        let mut outboxes = self.outboxes.borrow_mut();
        for (_, (_, task)) in outboxes.iter().filter(|&(&node, _)| !is_here(node)) {
            task.abort();
        }
        outboxes.retain(|&node, _| is_here(node));
        for member in view.members.iter().filter(|member| member.incarnation != own) {
            let (to, address, peers) =
                (member.incarnation, member.address.clone(), Arc::clone(peers));
            outboxes.entry(to).or_insert_with(|| {
                let outbox = Rc::<Outbox>::default();
                let sent = Rc::clone(&outbox);
                let task = spawn_local(async move {
                    while sent.deliver(&*peers, &address, (own, to)).await.is_err() {
                        tokio::time::sleep(RETRY).await;
                    }
                });
                (outbox, task.abort_handle())
            });
        }
    }

    /// Reads another node's messages, and gives `deliver` each that has not come before.
    pub(super) async fn receive(
        &self,
        stream: Box<dyn Stream>,
        own: &OwnIncarnation,
        deliver: impl Fn(Incarnation, Envelope<Item>),
    ) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        let (from, to): (Incarnation, Incarnation) = framing::read_frame(&mut stream).await?;
        // This node may only be late to see that it has joined. The sender then connects again.
        while to == own.get() {
            let (number, envelope): (u64, Envelope<Item>) =
                framing::read_frame(&mut stream).await?;
            let expected = self.received.borrow().get(&from).copied().unwrap_or(0);
            if number == expected && to == own.get() {
                self.received.borrow_mut().insert(from, number + 1);
                deliver(from, envelope);
            }
            if (number + 1) % ACKNOWLEDGE_EVERY == 0 && number <= expected {
                stream.write_u64_le(number + 1).await?;
                stream.flush().await?;
            }
        }
        Ok(())
    }
}
