//! Errors, and text on its way to and from C.

use std::ffi::{CStr, CString, c_char};

use crate::sys;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Status {
    /// A setting, a trace or an argument is wrong.
    Invalid,
    /// The tenant is at its limit.
    Busy,
    /// The data is truncated, malformed or forged.
    Corrupt,
    TooLarge,
    TimedOut,
    Disconnected,
    /// A `fail` step ran, or the other end answered with an error.
    Failed,
    /// Memory, a file or a kernel interface was refused.
    System,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    pub status: Status,
    pub text: String,
}

impl Error {
    pub(crate) fn new(code: sys::manxflow_status, text: &CStr) -> Self {
        let status = match code {
            sys::MANXFLOW_INVALID => Status::Invalid,
            sys::MANXFLOW_BUSY => Status::Busy,
            sys::MANXFLOW_CORRUPT => Status::Corrupt,
            sys::MANXFLOW_TOO_LARGE => Status::TooLarge,
            sys::MANXFLOW_TIMED_OUT => Status::TimedOut,
            sys::MANXFLOW_DISCONNECTED => Status::Disconnected,
            sys::MANXFLOW_FAILED => Status::Failed,
            _ => Status::System,
        };
        Self { status, text: text.to_string_lossy().into() }
    }

    pub(crate) fn invalid(text: &str) -> Self {
        Self { status: Status::Invalid, text: text.into() }
    }
}

/// Calls a function of the library, and returns its error if `has_failed` holds for its value.
pub(crate) fn attempt<T: Copy>(
    has_failed: impl FnOnce(T) -> bool,
    call: impl FnOnce(*mut sys::manxflow_error) -> T,
) -> Result<T, Error> {
    let mut error = sys::manxflow_error::default();
    let value = call(&raw mut error);
    if has_failed(value) {
        // SAFETY: the text starts as zeros, and the library always ends it with a NUL.
        return Err(Error::new(error.status, unsafe { CStr::from_ptr(error.text.as_ptr()) }));
    }
    Ok(value)
}

pub(crate) fn check(
    call: impl FnOnce(*mut sys::manxflow_error) -> sys::manxflow_status,
) -> Result<(), Error> {
    attempt(|status| status != sys::MANXFLOW_OK, call).map(drop)
}

pub(crate) fn c_text(text: impl AsRef<[u8]>) -> Result<CString, Error> {
    CString::new(text.as_ref()).map_err(|_| Error::invalid("a name or a word has a NUL in it"))
}

/// A list of C strings that ends with a null pointer.
pub(crate) struct Words {
    _texts: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Words {
    pub(crate) fn new(words: &[impl AsRef<str>]) -> Result<Self, Error> {
        let texts =
            words.iter().map(|word| c_text(word.as_ref())).collect::<Result<Vec<_>, _>>()?;
        let pointers = texts.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { _texts: texts, pointers })
    }

    pub(crate) fn as_ptr(&self) -> *const *const c_char {
        self.pointers.as_ptr()
    }
}

/// # Safety
/// `text` is null, or a C string that lives for `'a`.
pub(crate) unsafe fn text_at<'a>(text: *const c_char) -> Option<&'a str> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str().unwrap_or("?"))
}
