//! Messages: what `parse` makes and `serialize` takes.

use std::ffi::{CStr, c_int};
use std::{iter, ptr, slice, str};

use crate::error::c_text;
use crate::{Error, Request, sys};

const NULL: c_int = 1;
const BOOL: c_int = 2;
const INT: c_int = 3;
const UINT: c_int = 4;
const REAL: c_int = 5;
const TEXT: c_int = 6;
const BYTES: c_int = 7;
const LIST: c_int = 8;
const MAP: c_int = 9;

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    /// What is read is this only above `i64::MAX`.
    Uint(u64),
    Real(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    List(Vec<Value<'a>>),
    Map(Vec<(&'a str, Value<'a>)>),
}

struct Builder(sys::Handle);

impl Drop for Builder {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        unsafe { sys::manxflow_builder_free(self.0) }
    }
}

impl Value<'_> {
    /// # Safety
    /// The value is from the library, and its message outlives the answer.
    pub(crate) unsafe fn read(mut value: sys::Value) -> Option<Self> {
        // SAFETY: it is called only for kinds that have data.
        let bytes = |value: sys::Value| unsafe {
            slice::from_raw_parts(value.data, value.bits.try_into().unwrap_or(0))
        };
        let (whole, mut key, mut item) = (value, value, value);
        // SAFETY: the items are in the same message.
        let items = iter::from_fn(|| unsafe {
            sys::manxflow_next(&raw mut value, &raw mut key, &raw mut item)
                .then(|| Some((key, Self::read(item)?)))?
        });
        let text = |value| str::from_utf8(bytes(value)).unwrap_or_default();
        Some(match whole.kind {
            NULL => Self::Null,
            BOOL => Self::Bool(whole.bits != 0),
            INT => Self::Int(i64::from_ne_bytes(whole.bits.to_ne_bytes())),
            UINT => Self::Uint(whole.bits),
            REAL => Self::Real(f64::from_bits(whole.bits)),
            TEXT => Self::Text(text(whole)),
            BYTES => Self::Bytes(bytes(whole)),
            LIST => Self::List(items.map(|(_, item)| item).collect()),
            MAP => Self::Map(items.map(|(key, item)| (text(key), item)).collect()),
            _ => return None,
        })
    }

    fn put(&self, builder: &Builder, key: Option<&CStr>) -> Result<(), Error> {
        let key = key.map_or(ptr::null(), CStr::as_ptr);
        let (kind, bits, data) = match *self {
            Self::Null => (NULL, 0, ptr::null()),
            Self::Bool(truth) => (BOOL, truth.into(), ptr::null()),
            Self::Int(number) => (INT, u64::from_ne_bytes(number.to_ne_bytes()), ptr::null()),
            Self::Uint(number) => (UINT, number, ptr::null()),
            Self::Real(number) => (REAL, number.to_bits(), ptr::null()),
            Self::Text(text) => (TEXT, text.len() as u64, text.as_ptr()),
            Self::Bytes(bytes) => (BYTES, bytes.len() as u64, bytes.as_ptr()),
            Self::List(_) => (LIST, 0, ptr::null()),
            Self::Map(_) => (MAP, 0, ptr::null()),
        };
        if kind < LIST {
            // SAFETY: the builder copies the key and the data.
            unsafe { sys::manxflow_put(builder.0, key, sys::Value { kind, bits, data }) };
            return Ok(());
        }
        // SAFETY: as above.
        unsafe { sys::manxflow_begin(builder.0, key, kind) };
        match self {
            Self::List(items) => items.iter().try_for_each(|item| item.put(builder, None))?,
            Self::Map(items) => {
                items.iter().try_for_each(|(key, item)| item.put(builder, Some(&c_text(key)?)))?
            }
            _ => {}
        }
        // SAFETY: the builder is alive.
        unsafe { sys::manxflow_end(builder.0) };
        Ok(())
    }

    /// The data for a request with `is_message`. It is not for storing or sending.
    pub fn pack(&self) -> Result<Vec<u8>, Error> {
        let refusal = || Error::invalid("the message is too large, or nests too deep");
        // SAFETY: it takes nothing.
        let builder = Builder(unsafe { sys::manxflow_builder_new() });
        if builder.0.is_null() {
            return Err(refusal());
        }
        self.put(&builder, None)?;
        let (mut request, _) = Request::default().to_c(&[])?;
        // SAFETY: the message is copied while the builder is alive.
        unsafe {
            sys::manxflow_finish(builder.0, &raw mut request)
                .then(|| slice::from_raw_parts(request.data, request.size).to_vec())
                .ok_or_else(refusal)
        }
    }
}
