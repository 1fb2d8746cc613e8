//! Entity names, as OpenWhisk spells them.

use std::fmt;

use serde::{Deserialize, Serialize};

pub const MAX_NAME_BYTES: usize = 256;
/// Stands for the caller's namespace, in paths and in bodies.
pub const OWN_NAMESPACE: &str = "_";

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum NameError {
    #[error("name longer than allowed: {0} > {MAX_NAME_BYTES}.")]
    TooLong(usize),
    #[error(
        "The name of the entity contains illegal characters: {0:?}. A name starts with a letter, \
         digit or underscore, may go on with those, spaces and @ . & -, and does not end in \
         a space."
    )]
    Illegal(String),
    #[error("{0:?} is not an action's name. Write NAME or /NAMESPACE/NAME.")]
    Malformed(String),
}

pub fn check(name: &str) -> Result<(), NameError> {
    if name.len() > MAX_NAME_BYTES {
        return Err(NameError::TooLong(name.len()));
    }
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    let is_legal = name.bytes().next().is_some_and(is_word)
        && name.bytes().all(|byte| is_word(byte) || b"@ .&-".contains(&byte))
        && !name.ends_with(' ');
    if is_legal { Ok(()) } else { Err(NameError::Illegal(name.to_owned())) }
}

/// An action's name with its namespace, written `/namespace/name`.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct FullName {
    pub namespace: String,
    pub name: String,
}

impl FullName {
    /// Reads a name in a request body, on behalf of the namespace `caller`.
    pub fn resolve(text: &str, caller: &str) -> Result<Self, NameError> {
        let (namespace, name) = match text.strip_prefix('/').unwrap_or(text).split_once('/') {
            Some(parts) => parts,
            None if text.starts_with('/') => return Err(NameError::Malformed(text.to_owned())),
            None => (caller, text),
        };
        check(namespace)?;
        name.split('/').try_for_each(check)?;
        let namespace = if namespace == OWN_NAMESPACE { caller } else { namespace };
        Ok(Self { namespace: namespace.to_owned(), name: name.to_owned() })
    }
}

impl fmt::Display for FullName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "/{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_follow_openwhisks_pattern() {
        for name in ["a", "_", "9", "a b", "a@b.c&d-", &"x".repeat(256)] {
            assert_eq!(check(name), Ok(()), "{name}");
        }
        for name in ["", " a", "a ", "-a", "..", "a/b", "a\"b", "é", "a\n"] {
            assert!(matches!(check(name), Err(NameError::Illegal(_))), "{name}");
        }
        assert_eq!(check(&"x".repeat(257)), Err(NameError::TooLong(257)));
    }

    #[test]
    fn underscore_and_bare_names_mean_the_callers_namespace() {
        let resolve = |text| FullName::resolve(text, "me").map(|name| name.to_string());
        for text in ["f", "/_/f", "_/f", "/me/f"] {
            assert_eq!(resolve(text).unwrap(), "/me/f");
        }
        assert_eq!(resolve("/you/f").unwrap(), "/you/f");
        assert!(resolve("/f").is_err());
    }
}
