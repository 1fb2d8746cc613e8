//! Records of commits, each written by the script that applies its transaction's writes.
//!
//! They are fields of one hash in the registry's database, which no namespace can reach. Each node
//! also has a set of the fields that it wrote, so that it can find those that a crash left behind.

use std::sync::Arc;

use bytes::Bytes;
use faas_types::namespace::FIRST_NAMESPACE;

use super::handle::StorageHandle;
use super::resp::{self, Request};

const KEY: &str = "manx:commits";
/// If Redis has too few databases the SELECT fails. It then serves only one namespace, and the
/// records stay in that namespace's database.
const IN_REGISTRY: &str = "redis.pcall('SELECT', ARGV[1]) return redis.call(unpack(ARGV, 2))";
/// Lua can unpack only some thousands of arguments.
const FIELDS_PER_COMMAND: usize = 1000;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(String);

#[derive(Debug)]
pub struct CommitLog {
    storage: Arc<StorageHandle>,
    database: String,
    index_key: String,
}

#[derive(Debug)]
pub struct CommitRecord {
    pub field: String,
    pub value: Vec<u8>,
}

impl CommitLog {
    pub(crate) fn new(storage: Arc<StorageHandle>, database: u32, node_id: &str) -> Self {
        Self { storage, database: database.to_string(), index_key: format!("{KEY}:{node_id}") }
    }

    /// What a commit's script runs after the transaction's own writes.
    pub(crate) fn commands(&self, CommitRecord { field, value }: &CommitRecord) -> [Request; 3] {
        [
            resp::request(&[b"SELECT", self.database.as_bytes()]),
            resp::request(&[b"HSET", KEY.as_bytes(), field.as_bytes(), value]),
            resp::request(&[b"SADD", self.index_key.as_bytes(), field.as_bytes()]),
        ]
    }

    async fn ask_registry(&self, command: &[&str]) -> Result<Bytes, Unavailable> {
        let start = ["EVAL", IN_REGISTRY, "0", &self.database];
        let words: Vec<_> = start.iter().chain(command).map(|word| word.as_bytes()).collect();
        match self.storage.read(&FIRST_NAMESPACE.into(), resp::request(&words), None).await {
            None => Err(Unavailable("storage is unavailable".into())),
            Some(reply) if resp::is_error(&reply) => Err(Unavailable(resp::line_text(&reply))),
            Some(reply) => Ok(reply),
        }
    }

    pub async fn find(&self, field: &str) -> Result<Option<Vec<u8>>, Unavailable> {
        let reply = self.ask_registry(&["HGET", KEY, field]).await?;
        Ok(resp::bulk_text(&reply).map(<[u8]>::to_vec))
    }

    /// The fields that this node has written and not deleted.
    pub async fn list(&self) -> Result<Vec<String>, Unavailable> {
        let reply = self.ask_registry(&["SMEMBERS", &self.index_key]).await?;
        let text = |frame: &Bytes| String::from_utf8(resp::bulk_text(frame)?.to_vec()).ok();
        Ok(resp::elements(&reply).iter().filter_map(text).collect())
    }

    pub async fn delete(&self, fields: &[String]) -> Result<(), Unavailable> {
        for fields in fields.chunks(FIELDS_PER_COMMAND) {
            for start in [["HDEL", KEY], ["SREM", &self.index_key]] {
                let command = start.into_iter().chain(fields.iter().map(String::as_str));
                self.ask_registry(&Vec::from_iter(command)).await?;
            }
        }
        Ok(())
    }
}
