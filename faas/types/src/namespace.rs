//! A tenant and its keys.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use uuid::Uuid;

use crate::clock;

/// The namespace that a new node creates, named as OpenWhisk's own first one is.
pub const FIRST_NAMESPACE: &str = "guest";

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Namespace {
    pub name: String,
    pub keys: Vec<Key>,
}

/// Users hold it as `id:secret`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Key {
    pub id: String,
    secret: Secret,
    pub created_epoch_ms: Option<u64>,
    pub expires_epoch_ms: Option<u64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Secret {
    /// Only for the key that functions are given.
    Clear(String),
    /// Secrets are random and long, so a slow or salted hash would add nothing.
    Sha256(#[serde(with = "hex")] [u8; 32]),
}

impl Key {
    /// Also returns the key as its user holds it. It can be read again only if `is_for_functions`.
    pub fn generate(is_for_functions: bool) -> (Self, String) {
        // Version 4 UUIDs come from the operating system's generator: 244 bits in two.
        let secret = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        let id = Uuid::new_v4().to_string();
        let text = format!("{id}:{secret}");
        let (secret, created_epoch_ms) = (Secret::Clear(secret), Some(clock::epoch_ms()));
        let mut key = Self { id, secret, created_epoch_ms, expires_epoch_ms: None };
        if !is_for_functions {
            key.forget_secret();
        }
        (key, text)
    }

    pub fn forget_secret(&mut self) {
        if let Secret::Clear(secret) = &self.secret {
            self.secret = Secret::Sha256(Sha256::digest(secret).into());
        }
    }

    pub fn is_for_functions(&self) -> bool {
        matches!(self.secret, Secret::Clear(_))
    }

    pub fn has_expired(&self) -> bool {
        self.expires_epoch_ms.is_some_and(|expiry| expiry <= clock::epoch_ms())
    }

    fn has_secret(&self, offered: &str) -> bool {
        match &self.secret {
            Secret::Clear(secret) => secret.as_bytes().ct_eq(offered.as_bytes()).into(),
            Secret::Sha256(digest) => digest.ct_eq(&Sha256::digest(offered)).into(),
        }
    }
}

impl Namespace {
    pub fn accepts(&self, id: &str, secret: &str) -> bool {
        self.keys.iter().any(|key| key.id == id && key.has_secret(secret) && !key.has_expired())
    }

    /// The first namespace always has one, which is also in the data folder's `auth`.
    pub fn function_key(&self) -> Option<String> {
        self.keys.iter().find_map(|key| match &key.secret {
            Secret::Clear(secret) => Some(format!("{}:{secret}", key.id)),
            Secret::Sha256(_) => None,
        })
    }
}
