//! Parameters and annotations: keys with JSON values, which are kept as they were written.

use std::collections::BTreeMap;
use std::str::FromStr;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::json;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Pair {
    pub key: String,
    pub value: Box<RawValue>,
    /// A parameter that is set in the environment at import, and not passed to calls.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub init: bool,
}

impl Pair {
    pub fn new(key: &str, value: &impl Serialize) -> Self {
        let value = to_raw_value(value).expect("the project's own values are JSON");
        Self { key: key.to_owned(), value, init: false }
    }
}

/// In the order written. A repeated key keeps its last value.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(from = "Vec<Pair>")]
pub struct Pairs(Vec<Pair>);

impl From<Vec<Pair>> for Pairs {
    fn from(mut pairs: Vec<Pair>) -> Self {
        let mut seen = std::collections::HashSet::new();
        pairs.reverse();
        pairs.retain(|pair| seen.insert(pair.key.clone()));
        pairs.reverse();
        Self(pairs)
    }
}

impl Pairs {
    pub fn iter(&self) -> impl Iterator<Item = &Pair> {
        self.0.iter()
    }

    pub fn raw(&self, key: &str) -> Option<&RawValue> {
        self.iter().find(|pair| pair.key == key).map(|pair| &*pair.value)
    }

    /// `None` also when the value has another type.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.raw(key)?.get()).ok()
    }

    /// OpenWhisk reads a flag as set unless it is false, null, zero or empty. Whoever writes "false"
    /// means that too.
    pub fn is_set(&self, key: &str) -> bool {
        self.flag(key) != Some(false)
            && self.raw(key).is_some_and(|value| !matches!(value.get(), "null" | "0" | "\"\""))
    }

    /// One of Manx's own flags. Manifests often quote them, and Python capitalises them.
    pub fn flag(&self, key: &str) -> Option<bool> {
        let text = self.raw(key)?.get().trim_matches('"');
        let mut words = [("true", true), ("false", false)].into_iter();
        words.find(|(word, _)| text.eq_ignore_ascii_case(word)).map(|(_, flag)| flag)
    }

    pub fn is_true(&self, key: &str) -> bool {
        self.flag(key) == Some(true)
    }

    /// Manifests often quote their numbers.
    pub fn number<T: DeserializeOwned + FromStr>(&self, key: &str) -> Option<T> {
        self.get(key).or_else(|| self.get::<String>(key)?.trim().parse().ok())
    }

    pub fn merged(self, newer: Self) -> Self {
        self.0.into_iter().chain(newer.0).collect::<Vec<_>>().into()
    }

    pub fn without(mut self, keys: &[String]) -> Self {
        let keys: std::collections::HashSet<_> = keys.iter().collect();
        self.0.retain(|pair| !keys.contains(&pair.key));
        self
    }

    /// The environment variables that the `init` parameters define.
    pub fn init_variables(&self) -> BTreeMap<String, String> {
        let text = |raw: &str| serde_json::from_str(raw).unwrap_or_else(|_| raw.to_owned());
        let parameters = self.iter().filter(|pair| pair.init);
        parameters.map(|pair| (pair.key.clone(), text(pair.value.get()))).collect()
    }

    /// As a JSON object, without the `init` parameters.
    pub fn to_payload(&self) -> Bytes {
        let passed = self.iter().filter(|pair| !pair.init);
        let members = passed.map(|pair| format!("{}:{}", json::quote(&pair.key), pair.value));
        format!("{{{}}}", Vec::from_iter(members).join(",")).into()
    }

    pub fn size_bytes(&self) -> usize {
        self.iter().map(|pair| pair.key.len() + pair.value.get().len()).sum()
    }
}
