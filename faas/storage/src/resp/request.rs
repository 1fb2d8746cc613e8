//! Reads clients' requests: arrays of strings, or lines of words.

use std::ops::Range;

use bytes::Bytes;
use redis_protocol::resp2::decode::decode_range;
use redis_protocol::resp2::types::RangeFrame;

use super::{Inbox, Malformed, header};

const MAX_INLINE_BYTES: usize = 64 << 10;
const MAX_WORDS: usize = 1 << 20;
const BAD_COUNT: &str = "invalid multibulk length";
const BAD_LENGTH: &str = "invalid bulk length";

/// A command's name and its arguments. It is never empty.
pub type Request = Vec<Bytes>;

pub fn request(words: &[&[u8]]) -> Request {
    words.iter().map(|word| Bytes::copy_from_slice(word)).collect()
}

#[derive(Debug, Default)]
pub struct RequestReader {
    pub inbox: Inbox,
    /// How much of the first request has been read.
    offset: usize,
    missing: usize,
    words: Vec<Range<usize>>,
}

impl RequestReader {
    pub fn held_bytes(&self) -> usize {
        self.inbox.len() + size_of_val(self.words.as_slice())
    }

    pub fn next(&mut self, max_bytes: usize) -> Result<Option<Request>, Malformed> {
        loop {
            let request = match self.inbox.0.first() {
                None => None,
                Some(b'*') => self.array(max_bytes)?,
                Some(_) => self.line(max_bytes.min(MAX_INLINE_BYTES))?,
            };
            // Redis does not answer an empty request.
            if !request.as_ref().is_some_and(Vec::is_empty) {
                return Ok(request);
            }
        }
    }

    fn array(&mut self, max_bytes: usize) -> Result<Option<Request>, Malformed> {
        let bytes = &self.inbox.0[..];
        if self.offset == 0 {
            let Some((count, length)) = header(bytes, BAD_COUNT)? else { return Ok(None) };
            (self.missing, self.offset) = (usize::try_from(count).unwrap_or(0), length);
            if self.missing > MAX_WORDS {
                return Err(Malformed::new(BAD_COUNT));
            }
        }
        while self.missing > 0 {
            let Some((word, length)) = word(&bytes[self.offset..], self.offset, max_bytes)? else {
                return Ok(None);
            };
            self.words.push(word);
            self.offset += length;
            self.missing -= 1;
        }
        let whole = self.inbox.take(std::mem::take(&mut self.offset));
        Ok(Some(std::mem::take(&mut self.words).into_iter().map(|at| whole.slice(at)).collect()))
    }

    fn line(&mut self, max_bytes: usize) -> Result<Option<Request>, Malformed> {
        let bytes = &self.inbox.0[..];
        let end = memchr::memchr(b'\n', &bytes[self.offset..]).map(|found| self.offset + found);
        if end.unwrap_or(bytes.len()) > max_bytes {
            return Err(Malformed::new("too big inline request"));
        }
        self.offset = if end.is_some() { 0 } else { bytes.len() };
        let Some(end) = end else { return Ok(None) };
        let words = split(&self.inbox.take(end + 1));
        words.map(Some).ok_or_else(|| Malformed::new("unbalanced quotes in request"))
    }
}

/// Where in its request the string at `offset` lies, and how long its frame is.
fn word(
    bytes: &[u8],
    offset: usize,
    max_bytes: usize,
) -> Result<Option<(Range<usize>, usize)>, Malformed> {
    match bytes.first() {
        None => return Ok(None),
        Some(b'$') => {}
        Some(other) => {
            return Err(Malformed(format!("expected '$', got '{}'", other.escape_ascii())));
        }
    }
    let Some((size, _)) = header(bytes, BAD_LENGTH)? else { return Ok(None) };
    let size = usize::try_from(size).map_err(|_| Malformed::new(BAD_LENGTH))?;
    if offset.saturating_add(size) > max_bytes {
        return Err(Malformed(format!("a request may have at most {max_bytes} bytes")));
    }
    match decode_range(bytes) {
        Ok(None) => Ok(None),
        Ok(Some((RangeFrame::BulkString((start, end)), length))) => {
            Ok(Some((offset + start..offset + end, length)))
        }
        _ => Err(Malformed::new(BAD_LENGTH)),
    }
}

/// Splits a line as Redis does. `None` if a quote is not closed, or not followed by a space.
fn split(mut line: &[u8]) -> Option<Request> {
    let mut words = Vec::new();
    loop {
        line = line.trim_ascii_start();
        if line.is_empty() {
            return Some(words);
        }
        let is_plain = |byte: &&u8| !byte.is_ascii_whitespace() && !b"\"'".contains(byte);
        let mut word: Vec<u8> = line.iter().take_while(is_plain).copied().collect();
        line = &line[word.len()..];
        if let [quote @ (b'"' | b'\''), rest @ ..] = line {
            line = unquote(rest, *quote, &mut word)?;
        }
        words.push(word.into());
    }
}

/// Adds the text up to the closing quote to `word`, and returns what follows.
fn unquote<'a>(mut text: &'a [u8], quote: u8, word: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        let (byte, rest) = match (quote, text) {
            (_, []) => return None,
            (b'"', [b'\\', b'x', high, low, rest @ ..])
                if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() =>
            {
                (*hex::decode([*high, *low]).ok()?.first()?, rest)
            }
            (b'"', [b'\\', escaped, rest @ ..]) => {
                let named = b"nrtba".iter().position(|letter| letter == escaped);
                (named.map_or(*escaped, |index| b"\n\r\t\x08\x07"[index]), rest)
            }
            (b'\'', [b'\\', b'\'', rest @ ..]) => (b'\'', rest),
            (_, [byte, rest @ ..]) if *byte == quote => {
                return rest.first().is_none_or(u8::is_ascii_whitespace).then_some(rest);
            }
            (_, [byte, rest @ ..]) => (*byte, rest),
        };
        word.push(byte);
        text = rest;
    }
}
