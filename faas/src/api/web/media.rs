//! Which media types travel in JSON as text, and which in base64.

use hyper::HeaderMap;
use hyper::header::CONTENT_TYPE;

const TEXTUAL_APPLICATIONS: [&str; 6] = [
    "application/javascript",
    "application/x-javascript",
    "application/xml",
    "application/x-www-form-urlencoded",
    "application/x-sh",
    "application/x-tex",
];

/// A type and a subtype, in lower case. Text is in UTF-8 unless it is declared to be Latin-1.
pub(crate) struct Media {
    name: String,
    is_latin1: bool,
}

impl Media {
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let value =
            String::from_utf8_lossy(headers.get(CONTENT_TYPE)?.as_bytes()).to_ascii_lowercase();
        let mut parts = value.split(';').map(str::trim);
        let name = parts.next()?.to_owned();
        let charset = parts.find_map(|part| part.strip_prefix("charset=")).unwrap_or_default();
        Some(Self {
            name,
            is_latin1: ["iso-8859-1", "latin1"].contains(&charset.trim_matches('"')),
        })
    }

    pub(crate) fn decode(&self, bytes: &[u8]) -> String {
        match self.is_latin1 {
            true => bytes.iter().map(|&byte| char::from(byte)).collect(),
            false => String::from_utf8_lossy(bytes).into(),
        }
    }

    pub(crate) fn encode(&self, text: String) -> Vec<u8> {
        match self.is_latin1 {
            true => text.chars().map(|character| character.try_into().unwrap_or(b'?')).collect(),
            false => text.into(),
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.name
    }

    pub(crate) fn is(&self, name: &str) -> bool {
        self.name == name
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        self.name.split_once('/').is_some_and(|(main, sub)| !main.is_empty() && !sub.is_empty())
    }

    pub(crate) fn is_json(&self) -> bool {
        self.is("application/json") || self.name.ends_with("+json")
    }

    /// OpenWhisk counts every image as binary, SVG included.
    pub(crate) fn is_text(&self) -> bool {
        self.name.starts_with("text/")
            || self.is_json()
            || TEXTUAL_APPLICATIONS.contains(&self.name.as_str())
            || (self.name.starts_with("application/") && self.name.ends_with("+xml"))
    }
}
