//! A request's line and header fields (RFC 9112). A connection reuses one for all its requests.

use std::mem::MaybeUninit;
use std::ops::Range;

use http::{Method, StatusCode};

pub(crate) const MAX_HEAD_BYTES: usize = 256 * 1024;
const MAX_TARGET_BYTES: usize = 65_534;
const MAX_FIELDS: usize = 100;

/// How the end of a request's body is found.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Framing {
    Length(u64),
    Chunked,
}

#[derive(Debug, Default)]
pub struct Head {
    pub method: Method,
    /// Otherwise it is HTTP/1.1.
    pub is_http_1_0: bool,
    /// The path and the query.
    target: String,
    path_bytes: usize,
    /// The fields' names, in lower case, and their values.
    names: String,
    values: Vec<u8>,
    fields: Vec<[Range<usize>; 2]>,
}

impl Head {
    /// Returns the head's length, or `None` if more of it is to come.
    pub(crate) fn parse(&mut self, bytes: &[u8]) -> Result<Option<usize>, StatusCode> {
        let too_large = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
        let mut fields = [const { MaybeUninit::uninit() }; MAX_FIELDS];
        let mut request = httparse::Request::new(&mut []);
        let length = match request.parse_with_uninit_headers(bytes, &mut fields) {
            Ok(httparse::Status::Complete(length)) if length <= MAX_HEAD_BYTES => length,
            Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD_BYTES => return Ok(None),
            Ok(_) | Err(httparse::Error::TooManyHeaders) => return Err(too_large),
            Err(_) => return Err(StatusCode::BAD_REQUEST),
        };
        let method = Method::from_bytes(request.method.unwrap_or_default().as_bytes());
        self.method = method.map_err(|_| StatusCode::BAD_REQUEST)?;
        self.is_http_1_0 = request.version == Some(0);
        self.set_target(request.path.unwrap_or_default())?;
        self.names.clear();
        self.values.clear();
        self.fields.clear();
        for field in &*request.headers {
            let (name, value) = (self.names.len(), self.values.len());
            self.names.push_str(field.name);
            self.values.extend_from_slice(field.value);
            self.fields.push([name..self.names.len(), value..self.values.len()]);
        }
        self.names.make_ascii_lowercase();
        Ok(Some(length))
    }

    fn set_target(&mut self, mut target: &str) -> Result<(), StatusCode> {
        if target.len() > MAX_TARGET_BYTES {
            return Err(StatusCode::URI_TOO_LONG);
        }
        if !target.starts_with('/') && target != "*" {
            // A request to a proxy has the whole URL.
            let (_, address) = target.split_once("://").ok_or(StatusCode::BAD_REQUEST)?;
            target = address.find(['/', '?']).map_or("/", |start| &address[start..]);
        }
        let before = |text: &str, byte| memchr::memchr(byte, text.as_bytes()).unwrap_or(text.len());
        self.target.clear();
        self.target.push_str(&target[..before(target, b'#')]);
        self.path_bytes = before(&self.target, b'?');
        Ok(())
    }

    /// The path and the query, as they were sent.
    pub fn target(&self) -> &str {
        &self.target
    }

    pub fn path(&self) -> &str {
        &self.target[..self.path_bytes]
    }

    pub fn query(&self) -> Option<&str> {
        self.target.get(self.path_bytes + 1..)
    }

    /// Every field, in order, with its name in lower case.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let fields = self.fields.iter().cloned();
        fields.map(|[name, value]| (&self.names[name], &self.values[value]))
    }

    /// The values of the fields of this name, which is in lower case.
    pub fn values<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        let has_name = move |it: &Range<usize>| {
            it.len() == name.len() && self.names.as_bytes()[it.clone()] == *name.as_bytes()
        };
        self.fields
            .iter()
            .filter(move |[it, _]| has_name(it))
            .map(|[_, it]| &self.values[it.clone()])
    }

    pub fn value(&self, name: &str) -> Option<&[u8]> {
        self.values(name).next()
    }

    /// The comma-separated items of the fields of this name.
    pub(crate) fn items<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.values(name)
            .flat_map(|value| value.split(|&byte| byte == b','))
            .map(<[u8]>::trim_ascii)
    }

    pub(crate) fn wants_keep_alive(&self) -> bool {
        let has = |word: &[u8]| self.items("connection").any(|it| it.eq_ignore_ascii_case(word));
        !has(b"close") && (!self.is_http_1_0 || has(b"keep-alive"))
    }

    /// `None` for any request that a proxy in front of the server might read another way.
    pub(crate) fn framing(&self) -> Option<Framing> {
        let mut lengths = self.items("content-length");
        if self.value("transfer-encoding").is_some() {
            let is_chunked =
                self.items("transfer-encoding").map(|it| it.eq_ignore_ascii_case(b"chunked"));
            let is_plain = is_chunked.eq([true]) && lengths.next().is_none() && !self.is_http_1_0;
            return is_plain.then_some(Framing::Chunked);
        }
        let Some(digits) = lengths.next() else { return Some(Framing::Length(0)) };
        let is_plain = digits.iter().all(u8::is_ascii_digit) && lengths.all(|it| it == digits);
        std::str::from_utf8(digits).ok().filter(|_| is_plain)?.parse().ok().map(Framing::Length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Head {
        let mut head = Head::default();
        assert_eq!(head.parse(text.as_bytes()), Ok(Some(text.len())));
        head
    }

    #[test]
    fn a_target_is_split_whatever_its_form() {
        for target in ["/a/b?c=d?e", "http://host:80/a/b?c=d?e", "/a/b?c=d?e#f"] {
            let head = parsed(&format!("GET {target} HTTP/1.1\r\n\r\n"));
            assert_eq!((head.path(), head.query()), ("/a/b", Some("c=d?e")));
        }
        assert_eq!(parsed("GET /a HTTP/1.1\r\n\r\n").query(), None);
    }

    #[test]
    fn a_body_whose_end_is_in_doubt_is_refused() {
        let framing =
            |fields: &str| parsed(&format!("POST / HTTP/1.1\r\n{fields}\r\n\r\n")).framing();
        assert_eq!(framing("Content-Length: 7\r\ncontent-length: 7"), Some(Framing::Length(7)));
        assert_eq!(framing("Transfer-Encoding: Chunked"), Some(Framing::Chunked));
        for fields in [
            "Content-Length: +7",
            "Content-Length:",
            "Content-Length: 7, 8",
            "Content-Length: 99999999999999999999",
            "Content-Length: 7\r\nTransfer-Encoding: chunked",
            "Transfer-Encoding: chunked, chunked",
            "Transfer-Encoding: gzip",
        ] {
            assert_eq!(framing(fields), None, "{fields}");
        }
    }
}
