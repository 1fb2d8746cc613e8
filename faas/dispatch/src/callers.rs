//! Identifies the handler that a nested call comes from.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use faas_speculation::TransactionId;
use faas_types::namespace::Namespace;
use parking_lot::Mutex;
use uuid::Uuid;

pub const KEY_BYTES: usize = 32;
/// A handler's number names its shard, which leaves 17 bits to tell a shard's handlers apart.
pub const MAX_SHARDS: u8 = 64;
const MAX_RECENT_TRANSACTIONS: usize = 4096;
/// A handler connects to the API from its own address in 127.128.0.0/9.
const NETWORK: u32 = Ipv4Addr::new(127, 128, 0, 0).to_bits();
const NUMBER_MASK: u32 = (1 << 23) - 1;

/// Never zero. A caller can claim any number, so it is trusted only in the caller's namespace.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct HandlerNumber(pub u32);

impl HandlerNumber {
    /// `serial` counts the shard's handlers. The network's own address and its broadcast address
    /// are left out.
    pub(super) fn new(serial: u32, shard: usize) -> Self {
        let serials = NUMBER_MASK / u32::from(MAX_SHARDS) - 1;
        let shard = u32::try_from(shard).expect("shards are few");
        Self((serial % serials + 1) * u32::from(MAX_SHARDS) + shard)
    }

    pub(super) fn shard(self) -> usize {
        (self.0 % u32::from(MAX_SHARDS)) as usize
    }

    pub(super) fn address(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(NETWORK | self.0)
    }

    pub fn of_peer(address: IpAddr) -> Option<Self> {
        let IpAddr::V4(address) = address.to_canonical() else { return None };
        let bits = address.to_bits();
        (bits & !NUMBER_MASK == NETWORK).then_some(Self(bits & NUMBER_MASK))
    }
}

/// A request can arrive after the call that made it has ended, or its handler has been killed. It
/// still belongs to that call's transaction.
#[derive(Debug, Default)]
pub(super) struct RecentTransactions(VecDeque<(HandlerNumber, TransactionId)>);

impl RecentTransactions {
    pub(super) fn note(&mut self, handler: HandlerNumber, transaction: TransactionId) {
        self.0.truncate(MAX_RECENT_TRANSACTIONS - 1);
        self.0.push_front((handler, transaction));
    }

    pub(super) fn of(&self, handler: HandlerNumber) -> Option<TransactionId> {
        self.0.iter().find(|(number, _)| *number == handler).map(|(_, transaction)| *transaction)
    }
}

/// The socket for local calls, and the keys that let a namespace's functions use it.
#[derive(Debug)]
pub struct CallKeys {
    /// In the abstract namespace, which every cell shares with the host.
    pub socket_name: String,
    keys: Mutex<Keys>,
}

#[derive(Debug, Default)]
struct Keys {
    by_name: HashMap<String, String>,
    namespaces: HashMap<String, Arc<Namespace>>,
}

impl Default for CallKeys {
    fn default() -> Self {
        Self { socket_name: format!("manx-{}", Uuid::new_v4().simple()), keys: Mutex::default() }
    }
}

impl CallKeys {
    /// The value of `MANX_CALLS`.
    pub fn variable(&self, namespace: &Arc<Namespace>) -> String {
        let Keys { by_name, namespaces } = &mut *self.keys.lock();
        let key = by_name
            .entry(namespace.name.clone())
            .or_insert_with(|| Uuid::new_v4().simple().to_string());
        namespaces.insert(key.clone(), Arc::clone(namespace));
        format!("{}:{key}", self.socket_name)
    }

    pub fn namespace_of(&self, key: &[u8]) -> Option<Arc<Namespace>> {
        self.keys.lock().namespaces.get(std::str::from_utf8(key).ok()?).cloned()
    }
}
