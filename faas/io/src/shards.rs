//! The server's threads. Each shard is one thread with an event loop of its own.

use std::cell::Cell;
use std::io;
use std::thread::{self, JoinHandle};

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::watch;

const MAX_BLOCKING_THREADS: usize = 32;
/// How many tasks may run between two looks for events. A call takes four turns of its task.
const EVENT_INTERVAL: u32 = 128;

thread_local! {
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The number of the shard that this thread is, if it is one.
pub fn current() -> Option<usize> {
    CURRENT.get()
}

/// Dropping it ends the shards' tasks, and waits for their threads.
#[derive(Debug)]
pub struct Shards {
    pub handles: Vec<Handle>,
    stop: watch::Sender<()>,
    threads: Vec<JoinHandle<()>>,
}

fn event_loop() -> io::Result<Runtime> {
    let mut builder = Builder::new_current_thread();
    builder.event_interval(EVENT_INTERVAL).max_blocking_threads(MAX_BLOCKING_THREADS);
    builder.enable_all().build()
}

impl Shards {
    /// Also returns the event loop for the calling thread. That is the shard, if there is just one.
    pub fn start(count: usize) -> io::Result<(Self, Runtime)> {
        let (own, stop) = (event_loop()?, watch::Sender::new(()));
        let mut shards = Self { handles: Vec::new(), stop, threads: Vec::new() };
        if count == 1 {
            CURRENT.set(Some(0));
            shards.handles.push(own.handle().clone());
        }
        for number in shards.handles.len()..count {
            let (runtime, mut stop) = (event_loop()?, shards.stop.subscribe());
            shards.handles.push(runtime.handle().clone());
            shards.threads.push(thread::Builder::new().name("shard".into()).spawn(move || {
                CURRENT.set(Some(number));
                let _ = runtime.block_on(stop.changed());
            })?);
        }
        Ok((shards, own))
    }
}

impl Drop for Shards {
    fn drop(&mut self) {
        self.stop.send_replace(());
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
