//! Traces, and the ways to run them.

use std::ffi::CString;
use std::marker::PhantomData;
use std::os::fd::{IntoRawFd, OwnedFd};
use std::ptr;
use std::time::Duration;

use crate::error::{attempt, c_text, check, text_at};
use crate::output::Pending;
use crate::{Error, Origin, Output, sys};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[repr(u32)]
pub enum Framing {
    /// A length and a tag, 32 bits each. Replies come in any order.
    Tagged = sys::MANXFLOW_TAGGED,
    /// A length of 32 bits. Replies come in order.
    Length = sys::MANXFLOW_LENGTH,
    /// For a peer: HTTP/1.1, with nothing added.
    Http = sys::MANXFLOW_HTTP,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Request<'a> {
    /// The data is from [`Value::pack`](crate::Value::pack), or from an output that was a message.
    pub is_message: bool,
    /// Higher goes first.
    pub priority: u8,
    pub tenant: u32,
    /// Where the result goes, unless a `balance` step chooses.
    pub queue: u32,
    /// From now. Within a priority, the earliest goes first.
    pub deadline: Option<Duration>,
    /// Lowers the flow's limit.
    pub max_bytes: Option<usize>,
    pub method: Option<&'a str>,
    pub origin: Origin,
}

impl Request<'_> {
    /// The C request points into the returned method name, which must outlive its use.
    fn to_c(self, data: &[u8]) -> Result<(sys::manxflow_request, Option<CString>), Error> {
        let method = self.method.map(c_text).transpose()?;
        let micros = |time: Duration| time.as_micros().try_into().unwrap_or(u32::MAX).max(1);
        let request = sys::manxflow_request {
            data: data.as_ptr().cast(),
            size: data.len(),
            is_message: self.is_message,
            priority: self.priority,
            tenant: self.tenant,
            queue: self.queue,
            deadline_us: self.deadline.map_or(0, micros),
            max_bytes: self.max_bytes.map_or(0, |bytes| bytes.max(1)),
            method: method.as_ref().map_or(ptr::null(), |text| text.as_ptr()),
            origin: self.origin.0,
            ..Default::default()
        };
        Ok((request, method))
    }
}

/// A stored trace. It borrows its flow, which therefore stays open.
#[derive(Clone, Copy, Debug)]
pub struct Trace<'f> {
    pub(crate) flow: *mut sys::manxflow,
    pub(crate) handle: *const sys::manxflow_trace,
    pub(crate) flow_lifetime: PhantomData<&'f ()>,
}

// SAFETY: a stored trace never changes, and its flow may be called from any thread.
unsafe impl Send for Trace<'_> {}
// SAFETY: as above.
unsafe impl Sync for Trace<'_> {}

unsafe extern "C" fn call_back(raw: *mut sys::manxflow_result) {
    // SAFETY: the result is new, and `Trace::start` made its context.
    if let Some(mut output) = unsafe { Output::take(raw) } {
        output.take_callback().into_iter().for_each(|done| done(&output));
    }
}

impl<'f> Trace<'f> {
    pub fn name(self) -> &'f str {
        // SAFETY: a name lives as long as its flow.
        unsafe { text_at(sys::manxflow_trace_name(self.handle)) }.unwrap_or_default()
    }

    pub fn takes_message(self) -> bool {
        // SAFETY: the flow is open.
        unsafe { sys::manxflow_trace_takes_message(self.handle) }
    }

    /// Each step, as a line of a trace file.
    pub fn steps(self) -> impl Iterator<Item = &'f str> {
        // SAFETY: a step lives as long as its flow.
        (0..).map_while(move |index| unsafe {
            text_at(sys::manxflow_trace_step(self.handle, index))
        })
    }

    /// Runs the trace and waits for its result. The CPU's stages run on this thread.
    pub fn run<'a>(self, data: &'a [u8], request: &Request<'_>) -> Result<Output<'a>, Error>
    where
        'f: 'a,
    {
        let (request, _method) = request.to_c(data)?;
        // SAFETY: the output, which may point into the data, borrows it.
        let run =
            |error| unsafe { sys::manxflow_run(self.flow, self.handle, &raw const request, error) };
        // SAFETY: the result is new, and has no context.
        let output = unsafe { Output::take(attempt(<*mut _>::is_null, run)?) };
        let output = output.expect("it is not null");
        output.check().map(|()| output)
    }

    /// The result comes from [`Flow::wait`](crate::Flow::wait), with this token.
    pub fn submit(
        self,
        data: impl AsRef<[u8]> + Send + 'static,
        request: &Request<'_>,
        token: u64,
    ) -> Result<(), Error> {
        self.start(Pending { data: Box::new(data), token, done: None }, request)
    }

    /// `done` runs on any thread, perhaps before this returns, and must not block.
    pub fn submit_then(
        self,
        data: impl AsRef<[u8]> + Send + 'static,
        request: &Request<'_>,
        done: impl FnOnce(&Output<'_>) + Send + 'static,
    ) -> Result<(), Error> {
        self.start(Pending { data: Box::new(data), token: 0, done: Some(Box::new(done)) }, request)
    }

    fn start(self, pending: Pending, request: &Request<'_>) -> Result<(), Error> {
        let has_callback = pending.done.is_some();
        let pending = Box::into_raw(Box::new(pending));
        // SAFETY: it is ours until it has been submitted, and then the output's.
        let submitted = request.to_c(unsafe { (*(*pending).data).as_ref() }).and_then(
            |(mut request, _method)| {
                request.context = pending.cast();
                request.done = has_callback.then_some(call_back);
                // SAFETY: the context keeps the data until the result is released.
                check(|error| unsafe {
                    sys::manxflow_submit(self.flow, self.handle, &raw const request, error)
                })
            },
        );
        // SAFETY: a request that was refused has no result.
        submitted.inspect_err(|_| drop(unsafe { Box::from_raw(pending) }))
    }

    /// Runs on each frame from a connected socket, or from all that a listening one accepts.
    pub fn serve(
        self,
        socket: impl Into<OwnedFd>,
        framing: Framing,
        tenant: u32,
    ) -> Result<(), Error> {
        let socket = socket.into().into_raw_fd();
        // SAFETY: the library takes over the socket, even if it refuses it.
        check(|error| unsafe {
            sys::manxflow_serve(self.flow, socket, framing as u32, self.handle, tenant, error)
        })
    }

    /// Runs on each packet from a DPDK port.
    pub fn serve_port(self, port: u16, tenant: u32) -> Result<(), Error> {
        // SAFETY: the flow is open.
        check(|error| unsafe {
            sys::manxflow_serve_port(self.flow, port, self.handle, tenant, error)
        })
    }
}
