//! Query parameters.

use std::borrow::Cow;
use std::str::FromStr;

use super::error::{ApiError, ApiResult};

const DEFAULT_PAGE: u32 = 30;
const MAX_PAGE: u32 = 200;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Query<'a>(&'a str);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Page {
    pub(crate) skip: u32,
    pub(crate) limit: u32,
}

impl<'a> Query<'a> {
    pub(crate) fn new(query: Option<&'a str>) -> Self {
        Self(query.unwrap_or_default())
    }

    /// An empty value counts as none.
    pub(crate) fn text(self, name: &str) -> Option<Cow<'a, str>> {
        let mut pairs = self.0.split('&').filter(|pair| pair.starts_with(name));
        let decode =
            |pair: &'a str| form_urlencoded::parse(pair.as_bytes()).find(|(key, _)| key == name);
        pairs.find_map(decode).map(|(_, value)| value).filter(|value| !value.is_empty())
    }

    pub(crate) fn flag(self, name: &str, default: bool) -> ApiResult<bool> {
        let Some(value) = self.text(name) else { return Ok(default) };
        let is_among = |words: [&str; 4]| words.iter().any(|word| value.eq_ignore_ascii_case(word));
        if is_among(["true", "yes", "on", "1"]) {
            Ok(true)
        } else if is_among(["false", "no", "off", "0"]) {
            Ok(false)
        } else {
            Err(malformed(name, &value, "true or false"))
        }
    }

    pub(crate) fn number<T: FromStr>(self, name: &str) -> ApiResult<Option<T>> {
        let parse = |value: Cow<'_, str>| {
            value.parse().map_err(|_| malformed(name, &value, "a whole number, 0 or more"))
        };
        self.text(name).map(parse).transpose()
    }

    /// A limit of 0 means the most.
    pub(crate) fn page(self) -> ApiResult<Page> {
        let limit = self.number("limit")?.unwrap_or(DEFAULT_PAGE);
        if limit > MAX_PAGE {
            let expected = format!("in the range of 0 to {MAX_PAGE}");
            return Err(malformed("limit", &limit.to_string(), &expected));
        }
        let limit = if limit == 0 { MAX_PAGE } else { limit };
        Ok(Page { skip: self.number("skip")?.unwrap_or(0), limit })
    }
}

fn malformed(name: &str, value: &str, expected: &str) -> ApiError {
    ApiError::bad_request(format_args!(
        "The query parameter '{name}' was malformed: '{value}' is not {expected}."
    ))
}
