//! Finds where Redis's replies end, in either version of the protocol.

use bytes::Bytes;
use redis_protocol::resp2::types::RangeFrame;
use redis_protocol::{resp2, resp3};

use super::{Inbox, Malformed, header};

const BAD_REPLY: &str = "the server's reply is not in Redis's protocol";

/// How far a frame has been read.
#[derive(Debug, Default)]
struct Scan {
    offset: usize,
    /// Items still to come, at every depth together.
    missing: usize,
}

impl Scan {
    /// The length of the frame at the start of `bytes`, once all of it is there.
    fn resume(&mut self, bytes: &[u8]) -> Result<Option<usize>, Malformed> {
        if self.offset == 0 {
            self.missing = 1;
        }
        while self.missing > 0 {
            let rest = &bytes[self.offset..];
            let Some((items, length)) = token(rest)? else { return Ok(None) };
            // An attribute comes before its item, and Redis 7.0 can put a push inside EXEC's reply.
            let is_extra = rest[0] == b'|' || (rest[0] == b'>' && self.offset > 0);
            self.missing = self.missing.saturating_add(items) - usize::from(!is_extra);
            self.offset += length;
        }
        Ok(Some(std::mem::take(&mut self.offset)))
    }
}

/// A scalar, or an aggregate's header: how many items follow it, and its own length.
fn token(bytes: &[u8]) -> Result<Option<(usize, usize)>, Malformed> {
    let bad = |_| Malformed::new(BAD_REPLY);
    let counted = || {
        let found = header(bytes, BAD_REPLY)?;
        Ok(found.map(|(count, length)| (usize::try_from(count).unwrap_or(0), length)))
    };
    Ok(match bytes.first() {
        None => None,
        Some(b'*' | b'~' | b'>') => counted()?,
        Some(b'%' | b'|') => counted()?.map(|(pairs, length)| (pairs.saturating_mul(2), length)),
        Some(b'+' | b'-' | b':' | b'$') => {
            resp2::decode::decode_range(bytes).map_err(bad)?.map(|(_, length)| (0, length))
        }
        Some(b'_' | b'#' | b',' | b'(' | b'!') => {
            let decoded = resp3::decode::complete::decode_range(bytes).map_err(bad)?;
            decoded.map(|(_, length)| (0, length))
        }
        // The library knows two formats of verbatim string, and a script may name any.
        Some(b'=') => counted()?
            .map(|(size, length)| (0, size.saturating_add(length + 2)))
            .filter(|&(_, length)| length <= bytes.len()),
        Some(_) => return Err(Malformed::new(BAD_REPLY)),
    })
}

#[derive(Debug, Default)]
pub struct ReplyReader {
    pub inbox: Inbox,
    scan: Scan,
}

impl ReplyReader {
    pub fn next(&mut self) -> Result<Option<Bytes>, Malformed> {
        Ok(self.scan.resume(&self.inbox.0)?.map(|length| self.inbox.take(length)))
    }
}

/// The frames in a whole array, push or map. Anything else has none.
pub fn elements(frame: &Bytes) -> Vec<Bytes> {
    let mut found = Vec::new();
    if let (Some(b'*' | b'>' | b'%'), Ok(Some((_, mut offset)))) = (frame.first(), token(frame)) {
        while let Ok(Some(length)) = Scan::default().resume(&frame[offset..]) {
            found.push(frame.slice(offset..offset + length));
            offset += length;
        }
    }
    found
}

pub fn bulk_text(frame: &[u8]) -> Option<&[u8]> {
    match frame.starts_with(b"$").then(|| resp2::decode::decode_range(frame))? {
        Ok(Some((RangeFrame::BulkString((start, end)), _))) => frame.get(start..end),
        _ => None,
    }
}

pub fn integer(frame: &[u8]) -> Option<i64> {
    match frame.starts_with(b":").then(|| resp2::decode::decode_range(frame))? {
        Ok(Some((RangeFrame::Integer(number), _))) => Some(number),
        _ => None,
    }
}
