//! Which media types travel in JSON as text, and which in base64.

use faas_http::head::Head;

const TEXTUAL_APPLICATIONS: [&str; 6] = [
    "application/javascript",
    "application/x-javascript",
    "application/xml",
    "application/x-www-form-urlencoded",
    "application/x-sh",
    "application/x-tex",
];

#[derive(Clone, Copy)]
enum Charset {
    Utf8,
    Latin1,
    /// Only its ASCII is understood.
    Other,
}

/// A type and a subtype, in lower case. Text is in UTF-8 unless it is declared otherwise.
pub(crate) struct Media {
    name: String,
    charset: Charset,
}

impl Media {
    pub(crate) fn of(head: &Head) -> Option<Self> {
        Self::named(head.value("content-type")?)
    }

    pub(crate) fn named(content_type: &[u8]) -> Option<Self> {
        let value = String::from_utf8_lossy(content_type).to_ascii_lowercase();
        let mut parts = value.split(';').map(str::trim);
        let name = parts.next()?.to_owned();
        let charset = parts.find_map(|part| part.strip_prefix("charset=")).unwrap_or_default();
        let charset = match charset.trim_matches('"') {
            "" | "utf-8" | "utf8" | "us-ascii" => Charset::Utf8,
            "iso-8859-1" | "latin1" => Charset::Latin1,
            _ => Charset::Other,
        };
        Some(Self { name, charset })
    }

    /// `None` if any of it would be misread.
    pub(crate) fn decode(&self, bytes: &[u8]) -> Option<String> {
        match self.charset {
            Charset::Latin1 => Some(bytes.iter().map(|&byte| char::from(byte)).collect()),
            // In UTF-16 and UTF-32, a zero goes with each ASCII character.
            Charset::Other if !bytes.is_ascii() || bytes.contains(&0) => None,
            Charset::Utf8 | Charset::Other => String::from_utf8(bytes.into()).ok(),
        }
    }

    /// `None` if it has a character that cannot be written.
    pub(crate) fn encode(&self, text: String) -> Option<Vec<u8>> {
        match self.charset {
            Charset::Latin1 => text.chars().map(|character| character.try_into().ok()).collect(),
            Charset::Other if !text.is_ascii() => None,
            Charset::Utf8 | Charset::Other => Some(text.into()),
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
