//! Moves cores between pools by their load and their calls' ready time.

use super::profile::{HIGH_READY, LOW_READY, whole};
use super::{Policy, PoolId};

/// A pool that uses less of a core than this owns none, and only borrows.
const NEGLIGIBLE_LOAD: f64 = 0.1;

#[derive(Clone, Copy, Debug)]
struct Claim {
    pool: PoolId,
    owned: usize,
    /// Cores that the pool kept busy.
    used: usize,
    /// Cores that would have left none of its calls waiting.
    wanted: usize,
    /// Ready time as a share of execution time.
    ready: f64,
}

impl Policy {
    /// Sets each pool's cores from what it did since the last call of this.
    pub fn set_shares(&mut self) {
        let now = self.now;
        let window = now.saturating_sub(std::mem::replace(&mut self.shares_set_at, now));
        let window = window.as_secs_f64().max(f64::MIN_POSITIVE);
        let cores = |load: f64| whole((load - NEGLIGIBLE_LOAD).ceil());
        let mut claims = Vec::new();
        for (&id, pool) in &mut self.pools {
            pool.accrue(now);
            let usage = std::mem::take(&mut pool.usage);
            let executing = (usage.running + usage.blocked).as_secs_f64();
            let claim = Claim {
                pool: id,
                owned: pool.owned,
                used: cores(usage.running.as_secs_f64() / window),
                wanted: pool.capped(cores((usage.running + usage.ready).as_secs_f64() / window)),
                ready: usage.ready.as_secs_f64() / executing.max(f64::MIN_POSITIVE),
            };
            pool.was_overloaded = claim.ready > HIGH_READY;
            if claim.owned > 0 || claim.wanted > 0 {
                claims.push(claim);
            }
        }
        let reserve = self.settings.reserve_cores.unwrap_or(self.cores.len().div_ceil(8));
        divide(&mut claims, self.cores.len().saturating_sub(reserve).max(1));
        for claim in &claims {
            for _ in claim.owned..self.pools[&claim.pool].owned {
                self.cores.transfer(Some(claim.pool), None);
            }
        }
        for claim in &claims {
            for _ in self.pools[&claim.pool].owned..claim.owned {
                self.cores.transfer(None, Some(claim.pool));
            }
            self.pool_mut(claim.pool).owned = claim.owned;
        }
    }
}

/// Updates each claim's `owned`, so that together they hold at most `budget` cores.
fn divide(claims: &mut [Claim], budget: usize) {
    claims.sort_by(|a, b| b.ready.total_cmp(&a.ready).then(a.pool.cmp(&b.pool)));
    for claim in claims.iter_mut() {
        claim.owned =
            claim.owned.min(if claim.ready < LOW_READY { claim.used } else { claim.wanted });
    }
    let total = |claims: &[Claim]| claims.iter().map(|claim| claim.owned).sum::<usize>();
    // Spikes drew on the reserve; the largest owners refill it.
    while total(claims) > budget {
        claims.iter_mut().max_by_key(|claim| claim.owned).expect("some pool owns cores").owned -= 1;
    }
    let need = |claim: &Claim| if claim.ready > HIGH_READY { claim.wanted } else { claim.used };
    loop {
        let needy = (0..claims.len()).filter(|&index| claims[index].owned < need(&claims[index]));
        let Some(taker) = needy.min_by_key(|&index| claims[index].owned) else { return };
        if total(claims) == budget {
            // Taking only from a pool that has two more makes shares converge instead of swing.
            let richer = claims.iter().enumerate();
            let richer = richer.filter(|(_, claim)| claim.owned > claims[taker].owned + 1);
            let calmest = richer.max_by_key(|(_, claim)| (claim.ready < LOW_READY, claim.owned));
            match calmest {
                Some((giver, _)) if claims[taker].ready > HIGH_READY => claims[giver].owned -= 1,
                _ => {
                    claims[taker].used = claims[taker].owned;
                    claims[taker].wanted = claims[taker].owned;
                    continue;
                }
            }
        }
        claims[taker].owned += 1;
    }
}
