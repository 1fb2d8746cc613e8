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

/// A type and a subtype, in lower case and without parameters.
pub(crate) struct Media(String);

impl Media {
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let value = String::from_utf8_lossy(headers.get(CONTENT_TYPE)?.as_bytes());
        Some(Self(value.split(';').next()?.trim().to_ascii_lowercase()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn is(&self, name: &str) -> bool {
        self.0 == name
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        self.0.split_once('/').is_some_and(|(main, sub)| !main.is_empty() && !sub.is_empty())
    }

    pub(crate) fn is_json(&self) -> bool {
        self.is("application/json") || self.0.ends_with("+json")
    }

    /// OpenWhisk counts every image as binary, SVG included.
    pub(crate) fn is_text(&self) -> bool {
        self.0.starts_with("text/")
            || self.is_json()
            || TEXTUAL_APPLICATIONS.contains(&self.0.as_str())
            || (self.0.starts_with("application/") && self.0.ends_with("+xml"))
    }
}
