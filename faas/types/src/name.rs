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
    #[error("{0:?} is not an entity's name. Write [/NAMESPACE/][PACKAGE/]NAME.")]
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

/// An entity's name with its namespace, written `/namespace/name` or `/namespace/package/action`.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct FullName {
    pub namespace: String,
    pub name: String,
}

impl FullName {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }

    /// Reads a name in a request body, on behalf of the namespace `caller`. In `a/b`, `a` is a
    /// package unless it names that namespace.
    pub fn resolve(text: &str, caller: &str) -> Result<Self, NameError> {
        let is_rooted = text.starts_with('/');
        let path = text.strip_prefix('/').unwrap_or(text);
        path.split('/').try_for_each(check)?;
        let (namespace, name) = match (path.split_once('/'), path.matches('/').count()) {
            (None, _) if !is_rooted => (caller, path),
            (Some((first, _)), 1) if !is_rooted && first != caller && first != OWN_NAMESPACE => {
                (caller, path)
            }
            (Some(parts), 1 | 2) => parts,
            _ => return Err(NameError::Malformed(text.to_owned())),
        };
        Ok(Self::new(if namespace == OWN_NAMESPACE { caller } else { namespace }, name))
    }

    /// Without the first slash.
    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// As OpenWhisk's documents divide it: the namespace with any package, and the rest.
    pub fn path_and_leaf(&self) -> (String, String) {
        let path = self.path();
        let (folder, leaf) = path.rsplit_once('/').expect("a path has a namespace");
        (folder.to_owned(), leaf.to_owned())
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
        for text in ["p/f", "/_/p/f", "me/p/f"] {
            assert_eq!(resolve(text).unwrap(), "/me/p/f");
        }
        assert!(resolve("/f").is_err() && resolve("/a/b/c/d").is_err());
    }

    #[test]
    fn fuzzed_names_that_resolve_read_back_the_same() {
        manx_mutate::text(&["/_/tools/a b", "guest/hello", "x@y.z"], |text| {
            let name = FullName::resolve(text, "guest").ok();
            name.is_some_and(|name| {
                assert_eq!(FullName::resolve(&name.to_string(), "other").unwrap(), name);
                true
            })
        });
    }
}
