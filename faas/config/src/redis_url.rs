//! Where a Redis is, and how to log in to it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::Deserialize;

const DEFAULT_PORT: u16 = 6379;

/// No variant quotes the URL, which may hold a password.
#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum UrlError {
    #[error(
        "a Redis URL is redis://[USER:PASSWORD@]HOST[:PORT][/DB] or unix://[USER:PASSWORD@]/PATH"
    )]
    Shape,
    #[error("TLS to Redis (rediss://) is not supported; reach it through a tunnel such as stunnel")]
    Tls,
    #[error("the Redis URL's port is not from 1 to 65535; percent-encode any / ? # in a password")]
    Port,
    #[error(
        "the Redis URL's database is not a whole number; percent-encode any / ? # in a password"
    )]
    Database,
    #[error("the Redis URL's query may set only db, user and password")]
    Query,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Endpoint {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

/// It prints without its user and password.
#[derive(Clone, Deserialize, Eq, PartialEq)]
#[serde(try_from = "String")]
pub struct RedisUrl {
    pub endpoint: Endpoint,
    pub user: Option<Vec<u8>>,
    pub password: Option<Vec<u8>>,
    pub database: u32,
}

fn decoded(text: &str) -> Option<Vec<u8>> {
    (!text.is_empty()).then(|| percent_decode_str(text).collect())
}

fn tcp_endpoint(address: &str) -> Result<Endpoint, UrlError> {
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) if !address.ends_with(']') => {
            (host, port.parse().ok().filter(|&port| port > 0).ok_or(UrlError::Port)?)
        }
        _ => (address, DEFAULT_PORT),
    };
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    if host.is_empty() || (bracketed.is_none() && host.contains([':', ' '])) {
        return Err(UrlError::Shape);
    }
    Ok(Endpoint::Tcp { host: bracketed.unwrap_or(host).to_owned(), port })
}

impl FromStr for RedisUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        let (scheme, rest) = text.split_once("://").ok_or(UrlError::Shape)?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (login, address) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let number = |text: &str| text.parse().map_err(|_| UrlError::Database);
        let (endpoint, database) = match (scheme, path.trim_matches('/')) {
            ("redis", "") => (tcp_endpoint(address)?, 0),
            ("redis", database) => (tcp_endpoint(address)?, number(database)?),
            ("unix" | "redis+unix", name) if address.is_empty() && !name.is_empty() => {
                (Endpoint::Unix(percent_decode_str(path).decode_utf8_lossy().as_ref().into()), 0)
            }
            ("rediss", _) => return Err(UrlError::Tls),
            _ => return Err(UrlError::Shape),
        };
        let mut url = Self { endpoint, user: decoded(user), password: decoded(password), database };
        for setting in query.split('&').filter(|setting| !setting.is_empty()) {
            match setting.split_once('=') {
                Some(("db", value)) => url.database = number(value)?,
                Some(("user" | "username", value)) => url.user = decoded(value),
                Some(("pass" | "password", value)) => url.password = decoded(value),
                _ => return Err(UrlError::Query),
            }
        }
        Ok(url)
    }
}

impl TryFrom<String> for RedisUrl {
    type Error = UrlError;

    fn try_from(text: String) -> Result<Self, UrlError> {
        text.parse()
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.endpoint {
            Endpoint::Tcp { host, port } if host.contains(':') => {
                write!(formatter, "[{host}]:{port}")
            }
            Endpoint::Tcp { host, port } => write!(formatter, "{host}:{port}"),
            Endpoint::Unix(path) => write!(formatter, "{}", path.display()),
        }
    }
}

impl fmt::Debug for RedisUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{self}/{}", self.database)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_is_read_and_the_password_is_never_shown() {
        let url: RedisUrl = "redis://me:s%2Fe@cret@[::1]:7000/3".parse().unwrap();
        assert_eq!(url.user.as_deref(), Some(&b"me"[..]));
        assert_eq!(url.password.as_deref(), Some(&b"s/e@cret"[..]));
        assert_eq!(format!("{url:?}"), "[::1]:7000/3");
        let url: RedisUrl = "redis+unix:///run/my%20redis?db=2&password=secret".parse().unwrap();
        assert_eq!(format!("{url:?}"), "/run/my redis/2");
        assert_eq!("redis://cache".parse::<RedisUrl>().unwrap().to_string(), "cache:6379");
    }

    #[test]
    fn bad_urls_are_refused() {
        for (text, error) in [
            ("cache:6379", UrlError::Shape),
            ("redis://", UrlError::Shape),
            ("unix://relative/path", UrlError::Shape),
            ("rediss://cache", UrlError::Tls),
            ("redis://:pass/word@cache", UrlError::Port),
            ("redis://cache/first", UrlError::Database),
            ("redis://cache?ssl=true", UrlError::Query),
        ] {
            assert_eq!(text.parse::<RedisUrl>(), Err(error), "{text}");
        }
    }

    #[test]
    fn fuzzed_urls_are_read_or_refused() {
        let seeds = ["redis://me:p%40ss@[::1]:6380/3?db=2&user=a", "unix:///run/r.sock?password=x"];
        manx_mutate::text(&seeds, |text| text.parse::<RedisUrl>().map(|it| it.to_string()).is_ok());
    }
}
