//! Matches the names of commands and options without regard to case.

use bytes::Bytes;

/// No name that is matched against is longer. A longer word becomes the empty name.
const MAX_NAME_BYTES: usize = 24;

/// A word in lower case, held without allocating.
pub struct Name([u8; MAX_NAME_BYTES], usize);

impl Name {
    pub fn of(word: Option<&Bytes>) -> Self {
        let word = word.filter(|word| word.len() <= MAX_NAME_BYTES).map_or(&[][..], |word| word);
        let mut name = Self([0; MAX_NAME_BYTES], word.len());
        name.0[..word.len()].copy_from_slice(word);
        name.0.make_ascii_lowercase();
        name
    }

    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0[..self.1]).unwrap_or_default()
    }
}
