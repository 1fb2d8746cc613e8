//! Messages: what `parse` makes and `serialize` takes.

use std::ffi::CStr;
use std::{iter, ptr, slice, str};

use crate::error::c_text;
use crate::{Error, sys};

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    /// A number is read as this only if it is above `i64::MAX`.
    Uint(u64),
    Real(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    List(Vec<Value<'a>>),
    Map(Vec<(&'a str, Value<'a>)>),
}

struct Builder(*mut sys::manxflow_builder);

impl Drop for Builder {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        unsafe { sys::manxflow_builder_free(self.0) }
    }
}

impl Value<'_> {
    /// # Safety
    /// The value is from the library, and its message outlives the answer.
    pub(crate) unsafe fn read(mut value: sys::manxflow_value) -> Option<Self> {
        // SAFETY: it is called only for kinds that have data.
        let bytes = |value: sys::manxflow_value| unsafe {
            slice::from_raw_parts(value.data.cast(), value.union1.size)
        };
        let (whole, mut key, mut item) = (value, value, value);
        // SAFETY: the items are in the same message.
        let items = iter::from_fn(|| unsafe {
            sys::manxflow_next(&raw mut value, &raw mut key, &raw mut item)
                .then(|| Some((key, Self::read(item)?)))?
        });
        // SAFETY: every member of the union is 64 plain bits.
        let bits = unsafe { whole.union1.natural };
        let text = |value| str::from_utf8(bytes(value)).unwrap_or_default();
        Some(match whole.kind {
            sys::MANXFLOW_NULL => Self::Null,
            sys::MANXFLOW_BOOL => Self::Bool(bits != 0),
            sys::MANXFLOW_INT => Self::Int(i64::from_ne_bytes(bits.to_ne_bytes())),
            sys::MANXFLOW_UINT => Self::Uint(bits),
            sys::MANXFLOW_REAL => Self::Real(f64::from_bits(bits)),
            sys::MANXFLOW_TEXT => Self::Text(text(whole)),
            sys::MANXFLOW_BYTES => Self::Bytes(bytes(whole)),
            sys::MANXFLOW_LIST => Self::List(items.map(|(_, item)| item).collect()),
            sys::MANXFLOW_MAP => Self::Map(items.map(|(key, item)| (text(key), item)).collect()),
            _ => return None,
        })
    }

    fn put(&self, builder: &Builder, key: Option<&CStr>) -> Result<(), Error> {
        let key = key.map_or(ptr::null(), CStr::as_ptr);
        let (kind, bits, data) = match *self {
            Self::Null => (sys::MANXFLOW_NULL, 0, ptr::null()),
            Self::Bool(truth) => (sys::MANXFLOW_BOOL, truth.into(), ptr::null()),
            Self::Int(number) => {
                (sys::MANXFLOW_INT, u64::from_ne_bytes(number.to_ne_bytes()), ptr::null())
            }
            Self::Uint(number) => (sys::MANXFLOW_UINT, number, ptr::null()),
            Self::Real(number) => (sys::MANXFLOW_REAL, number.to_bits(), ptr::null()),
            Self::Text(text) => (sys::MANXFLOW_TEXT, text.len() as u64, text.as_ptr()),
            Self::Bytes(bytes) => (sys::MANXFLOW_BYTES, bytes.len() as u64, bytes.as_ptr()),
            Self::List(_) => (sys::MANXFLOW_LIST, 0, ptr::null()),
            Self::Map(_) => (sys::MANXFLOW_MAP, 0, ptr::null()),
        };
        if kind < sys::MANXFLOW_LIST {
            let mut value = sys::manxflow_value { kind, data: data.cast(), ..Default::default() };
            value.union1.natural = bits;
            // SAFETY: the builder copies the key and the data.
            unsafe { sys::manxflow_put(builder.0, key, value) };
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
        let mut request = sys::manxflow_request::default();
        // SAFETY: the message is copied while the builder is alive.
        unsafe {
            sys::manxflow_finish(builder.0, &raw mut request)
                .then(|| slice::from_raw_parts(request.data.cast(), request.size).to_vec())
                .ok_or_else(refusal)
        }
    }
}
