//! Redis has one cache of scripts for all databases. A namespace finds only its own scripts there.

use std::collections::HashSet;

use bytes::Bytes;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use crate::resp::{Name, Request};

/// Past this they are forgotten, and clients send them again as after Redis's own restart.
const MAX_SCRIPTS: usize = 65_536;
const NO_SUCH_SCRIPT: Bytes = Bytes::from_static(&[b'0'; 40]);

/// The SHA-1 digests of the scripts that a namespace has sent.
#[derive(Default)]
pub(crate) struct Scripts(HashSet<[u8; 20]>);

impl Scripts {
    /// Notes a script that the request sends, and replaces any digest that names another's.
    pub(crate) fn confine(&mut self, request: &mut Request) {
        let (name, subcommand) = (Name::of(request.first()), Name::of(request.get(1)));
        match (name.as_str(), subcommand.as_str(), request.as_mut_slice()) {
            ("eval" | "eval_ro", _, [_, script, _, ..]) | ("script", "load", [_, _, script]) => {
                self.add(script);
            }
            ("evalsha" | "evalsha_ro", _, [_, digest, ..]) => self.check(digest),
            ("script", "exists", [_, _, digests @ ..]) => {
                digests.iter_mut().for_each(|digest| self.check(digest));
            }
            _ => {}
        }
    }

    fn add(&mut self, script: &[u8]) {
        if self.0.len() == MAX_SCRIPTS {
            self.0.clear();
        }
        self.0.extend(<[u8; 20]>::try_from(digest(&SHA1_FOR_LEGACY_USE_ONLY, script).as_ref()));
    }

    fn check(&self, digits: &mut Bytes) {
        let mut digest = [0; 20];
        let is_own =
            hex::decode_to_slice(&*digits, &mut digest).is_ok() && self.0.contains(&digest);
        if !is_own && digits.len() == NO_SUCH_SCRIPT.len() {
            *digits = NO_SUCH_SCRIPT;
        }
    }
}
