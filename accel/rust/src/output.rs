//! A request's result.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::slice;

use crate::error::{c_text, text_at};
use crate::{Error, Value, sys};

/// Where a request came from. Passing it back makes `send` and `rpc-reply` answer that request.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Origin(pub(crate) sys::manxflow_origin);

type Callback = Box<dyn FnOnce(&Output<'_>) + Send>;

/// What a submitted request keeps alive.
pub(crate) struct Pending {
    pub(crate) data: Box<dyn AsRef<[u8]> + Send>,
    pub(crate) token: u64,
    pub(crate) done: Option<Callback>,
}

/// A request's result. It holds one of its flow's buffers until it is dropped.
#[derive(Debug)]
pub struct Output<'a>(NonNull<sys::manxflow_result>, PhantomData<&'a [u8]>);

// SAFETY: a result may be released on any thread, and its context is `Send`.
unsafe impl Send for Output<'_> {}

impl Output<'_> {
    /// # Safety
    /// The result is null or has no other owner, and its context is null or a boxed `Pending`.
    pub(crate) unsafe fn take(raw: *mut sys::manxflow_result) -> Option<Self> {
        NonNull::new(raw).map(|raw| Self(raw, PhantomData))
    }

    fn raw(&self) -> &sys::manxflow_result {
        // SAFETY: it has not been released.
        unsafe { self.0.as_ref() }
    }

    fn pending(&self) -> *mut Pending {
        self.raw().context.cast()
    }

    pub(crate) fn take_callback(&mut self) -> Option<Callback> {
        // SAFETY: the context is this output's own.
        unsafe { self.pending().as_mut() }?.done.take()
    }

    pub fn check(&self) -> Result<(), Error> {
        match self.raw().status {
            sys::MANXFLOW_OK => Ok(()),
            // SAFETY: a result's error is always a C string.
            code => Err(Error::new(code, unsafe { CStr::from_ptr(self.raw().error) })),
        }
    }

    /// Empty if it failed.
    pub fn data(&self) -> &[u8] {
        // SAFETY: the data is never null, and lives until the release.
        unsafe { slice::from_raw_parts(self.raw().data.cast(), self.raw().size) }
    }

    pub fn is_message(&self) -> bool {
        self.raw().is_message
    }

    pub fn is_late(&self) -> bool {
        self.raw().is_late
    }

    pub fn tenant(&self) -> u32 {
        self.raw().tenant
    }

    pub fn origin(&self) -> Origin {
        Origin(self.raw().origin)
    }

    /// Empty unless it is an RPC.
    pub fn method(&self) -> &str {
        // SAFETY: it lives until the release.
        unsafe { text_at(self.raw().method) }.unwrap_or_default()
    }

    /// The token given to `Trace::submit`, or None for a request that came from the network.
    pub fn token(&self) -> Option<u64> {
        // SAFETY: the context is this output's own.
        unsafe { self.pending().as_ref() }.map(|pending| pending.token)
    }

    /// The value at a path such as `user.emails.0`. The empty path is the whole message.
    pub fn get(&self, path: &str) -> Option<Value<'_>> {
        let path = c_text(path).ok()?;
        // SAFETY: the value points into the data, which the answer borrows.
        unsafe { Value::read(sys::manxflow_get(self.0.as_ptr(), path.as_ptr())) }
    }
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        let pending = self.pending();
        // SAFETY: this is the only owner of both, and the data outlives the result.
        unsafe {
            sys::manxflow_release(self.0.as_ptr());
            drop((!pending.is_null()).then(|| Box::from_raw(pending)));
        }
    }
}
