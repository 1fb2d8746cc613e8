//! A flow: its settings, keys, traces, sockets and queues.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use crate::error::{Words, attempt, c_text, check, text_at};
use crate::sys::MANXFLOW_EVERY_TENANT as EVERY_TENANT;
use crate::{Error, Framing, Output, Trace, sys};

/// Dropping it finishes queued work, and fails what awaits the network.
#[derive(Debug)]
pub struct Flow(*mut sys::manxflow);

// SAFETY: every function of the library may be called from any thread.
unsafe impl Send for Flow {}
// SAFETY: as above.
unsafe impl Sync for Flow {}

impl Flow {
    /// Each setting is `name=value`.
    pub fn open(settings: &[impl AsRef<str>]) -> Result<Self, Error> {
        let settings = Words::new(settings)?;
        // SAFETY: the list ends with a null pointer.
        let open = |error| unsafe { sys::manxflow_open(settings.as_ptr(), error) };
        attempt(<*mut _>::is_null, open).map(Self)
    }

    /// With no tenant, the key is every tenant's.
    pub fn set_key(&self, tenant: Option<u32>, name: &str, key: &[u8]) -> Result<(), Error> {
        let (tenant, name) = (tenant.unwrap_or(EVERY_TENANT), c_text(name)?);
        // SAFETY: the library copies the name and the key.
        check(|error| unsafe {
            sys::manxflow_set_key(
                self.0,
                tenant,
                name.as_ptr(),
                key.as_ptr().cast(),
                key.len(),
                error,
            )
        })
    }

    pub fn set_limit(&self, tenant: Option<u32>, requests: u32) -> Result<(), Error> {
        // SAFETY: the flow is open.
        match unsafe { sys::manxflow_set_limit(self.0, tenant.unwrap_or(EVERY_TENANT), requests) } {
            sys::MANXFLOW_OK => Ok(()),
            _ => Err(Error::invalid("there is no such tenant")),
        }
    }

    /// Back ends, thresholds and counts, as JSON.
    pub fn report(&self) -> String {
        // SAFETY: the text is copied before it is freed, by the C library that made it.
        unsafe {
            let text = sys::manxflow_report(self.0);
            let report = text_at(text).unwrap_or("null").to_owned();
            libc::free(text.cast());
            report
        }
    }

    fn trace(
        &self,
        call: impl FnOnce(*mut sys::manxflow_error) -> *const sys::manxflow_trace,
    ) -> Result<Trace<'_>, Error> {
        let handle = attempt(<*const _>::is_null, call)?;
        Ok(Trace { flow: self.0, handle, flow_lifetime: PhantomData })
    }

    /// Each step is the words of a line of a trace file.
    pub fn define(&self, name: &str, steps: &[&[&str]]) -> Result<Trace<'_>, Error> {
        let name = c_text(name)?;
        let steps = steps.iter().map(|words| Words::new(words)).collect::<Result<Vec<_>, _>>()?;
        let list: Vec<_> = steps.iter().map(Words::as_ptr).chain([std::ptr::null()]).collect();
        // SAFETY: each list ends with a null pointer, and the library copies them.
        self.trace(|error| unsafe {
            sys::manxflow_define(self.0, name.as_ptr(), list.as_ptr(), error)
        })
    }

    /// Stores all of a file's traces or none, and returns the first.
    pub fn load(&self, path: &Path) -> Result<Trace<'_>, Error> {
        let path = c_text(path.as_os_str().as_bytes())?;
        // SAFETY: the path outlives the call.
        self.trace(|error| unsafe { sys::manxflow_load(self.0, path.as_ptr(), error) })
    }

    /// A stored trace, or else a built-in one.
    pub fn find(&self, name: &str) -> Result<Trace<'_>, Error> {
        let name = c_text(name)?;
        // SAFETY: the name outlives the call.
        self.trace(|error| unsafe { sys::manxflow_find(self.0, name.as_ptr(), error) })
    }

    /// The names of stored traces, and then of built-in ones.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        // SAFETY: a name lives as long as its flow.
        (0..).map_while(|index| unsafe { text_at(sys::manxflow_name_at(self.0, index)) })
    }

    /// The queue's oldest result, which may be a failure.
    pub fn wait(&self, queue: u32, timeout: Option<Duration>) -> Option<Output<'_>> {
        let whole_ms = |time: Duration| time.as_nanos().div_ceil(1_000_000);
        let timeout_ms = timeout.map_or(-1, |time| whole_ms(time).try_into().unwrap_or(c_int::MAX));
        // SAFETY: the result is new, and any context in it was put there by `Trace::submit`.
        unsafe { Output::take(sys::manxflow_wait(self.0, queue, timeout_ms)) }
    }

    /// Readable while the queue has results.
    pub fn queue_fd(&self, queue: u32) -> Option<BorrowedFd<'_>> {
        // SAFETY: the flow keeps the descriptor open.
        unsafe {
            let descriptor = sys::manxflow_queue_fd(self.0, queue);
            (descriptor >= 0).then(|| BorrowedFd::borrow_raw(descriptor))
        }
    }

    /// Makes a connected socket the peer of `send to=NAME`.
    pub fn connect(
        &self,
        name: &str,
        socket: impl Into<OwnedFd>,
        framing: Framing,
    ) -> Result<(), Error> {
        let name = c_text(name)?;
        let socket = socket.into().into_raw_fd();
        // SAFETY: the library takes over the socket, even if it refuses it.
        check(|error| unsafe {
            sys::manxflow_connect(self.0, name.as_ptr(), socket, framing as u32, error)
        })
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        // SAFETY: every trace and output borrows the flow, so none is left.
        unsafe { sys::manxflow_close(self.0) }
    }
}
