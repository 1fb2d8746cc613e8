//! A shared link speaks RESP2. This turns its replies into what Redis would tell a RESP3 client.

use bytes::Bytes;

use crate::resp::{self, NIL, Protocol};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Shape {
    /// A status, a number, a string or nil.
    Scalar,
    /// An array of those.
    Values,
    /// An array of strings, which is a map or a set as this byte says.
    Aggregate(u8),
    /// The reply to INFO, which is a verbatim string.
    Info,
    /// The server's description, which also moves the client to this protocol.
    Hello(Protocol),
    /// The reply to PUBSUB, which is the same in both.
    Channels,
}

impl Shape {
    pub fn convert(self, reply: Bytes, protocol: Protocol) -> Bytes {
        if protocol == Protocol::Resp2 || resp::is_error(&reply) {
            return reply;
        }
        let scalar = |frame: Bytes| if frame == NIL { protocol.null() } else { frame };
        match self {
            Self::Scalar | Self::Channels => scalar(reply),
            Self::Values => {
                let values: Vec<Bytes> = resp::elements(&reply).into_iter().map(scalar).collect();
                resp::aggregate(b'*', &values)
            }
            Self::Aggregate(kind) => resp::aggregate(kind, &resp::elements(&reply)),
            Self::Info => {
                let text = resp::bulk_text(&reply).unwrap_or_default();
                [format!("={}\r\ntxt:", text.len() + 4).as_bytes(), text, b"\r\n"].concat().into()
            }
            Self::Hello(_) => description(&reply),
        }
    }
}

fn description(reply: &Bytes) -> Bytes {
    let as_map = |array: &Bytes| resp::aggregate(b'%', &resp::elements(array));
    let mut fields = resp::elements(reply);
    for pair in fields.chunks_exact_mut(2) {
        match resp::bulk_text(&pair[0]) {
            Some(b"proto") => pair[1] = Bytes::from_static(b":3\r\n"),
            Some(b"modules") => {
                let modules: Vec<Bytes> = resp::elements(&pair[1]).iter().map(as_map).collect();
                pair[1] = resp::aggregate(b'*', &modules);
            }
            _ => {}
        }
    }
    resp::aggregate(b'%', &fields)
}
