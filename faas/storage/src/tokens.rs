//! The passwords in functions' `REDIS_URL`. They last as long as the server's process.

use std::collections::HashMap;

use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use uuid::Uuid;

/// Separates a token from an action's id, in a password that has both.
const LABEL: char = '.';

/// Splits a password into its token and any action's id.
pub(crate) fn unlabelled(password: &[u8]) -> (&[u8], Option<u64>) {
    let parts = std::str::from_utf8(password).ok().and_then(|text| text.split_once(LABEL));
    let parts = parts.and_then(|(token, label)| {
        Some((token.as_bytes(), Some(u64::from_str_radix(label, 16).ok()?)))
    });
    parts.unwrap_or((password, None))
}

/// 122 bits from the operating system's generator, in hexadecimal.
pub(crate) fn secret() -> String {
    Uuid::new_v4().simple().to_string()
}

/// A token is `NUMBER-SECRET`. The number finds the namespace, so no look-up depends on a secret.
#[derive(Default)]
pub(crate) struct Tokens(Mutex<Table>);

#[derive(Default)]
struct Table {
    numbers: HashMap<String, usize>,
    /// Each namespace, with its token.
    issued: Vec<(String, String)>,
}

impl Tokens {
    pub(crate) fn password(&self, namespace: &str, action: Option<u64>) -> String {
        let Table { numbers, issued } = &mut *self.0.lock();
        let number = *numbers.entry(namespace.to_owned()).or_insert_with(|| {
            issued.push((namespace.to_owned(), format!("{}-{}", issued.len(), secret())));
            issued.len() - 1
        });
        let (_, token) = &issued[number];
        action.map_or_else(|| token.clone(), |action| format!("{token}{LABEL}{action:x}"))
    }

    pub(crate) fn namespace(&self, token: &[u8]) -> Option<String> {
        let (number, _) = std::str::from_utf8(token).ok()?.split_once('-')?;
        let table = self.0.lock();
        let (namespace, issued) = table.issued.get(number.parse::<usize>().ok()?)?;
        bool::from(issued.as_bytes().ct_eq(token)).then(|| namespace.clone())
    }
}
