//! A tenant and its key.

use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use uuid::Uuid;

/// The namespace that a new node creates, named as OpenWhisk's own first one is.
pub const FIRST_NAMESPACE: &str = "guest";

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Namespace {
    pub name: String,
    pub uuid: String,
    pub secret: String,
}

impl Namespace {
    pub fn with_new_key(name: &str) -> Self {
        // Version 4 UUIDs come from the operating system's generator: 244 bits in two.
        let secret = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        Self { name: name.to_owned(), uuid: Uuid::new_v4().to_string(), secret }
    }

    pub fn key(&self) -> String {
        format!("{}:{}", self.uuid, self.secret)
    }

    pub fn has_secret(&self, secret: &str) -> bool {
        self.secret.as_bytes().ct_eq(secret.as_bytes()).into()
    }
}
