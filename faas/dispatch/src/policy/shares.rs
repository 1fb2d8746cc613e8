//! Moves cores between pools by their load and their calls' ready time.

use std::time::Duration;

use super::PoolId;
use super::profile::{HIGH_READY, LOW_READY, whole};
use super::roster::Roster;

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

/// Sets each pool's cores from what it did in the last `window`. `reserve` is the node's.
pub(super) fn set(roster: &mut Roster, window: Duration, reserve: Option<usize>) {
    let window = window.as_secs_f64().max(f64::MIN_POSITIVE);
    let cores = |load: f64| whole((load - NEGLIGIBLE_LOAD).ceil());
    let mut claims = Vec::new();
    for (&id, pool) in &mut roster.pools {
        pool.accrue(roster.now);
        let usage = std::mem::take(&mut pool.share.usage);
        let executing = (usage.running + usage.blocked).as_secs_f64();
        let claim = Claim {
            pool: id,
            owned: pool.share.owned,
            used: cores(usage.running.as_secs_f64() / window),
            wanted: pool.capped(cores((usage.running + usage.ready).as_secs_f64() / window)),
            ready: usage.ready.as_secs_f64() / executing.max(f64::MIN_POSITIVE),
        };
        pool.share.was_overloaded = claim.ready > HIGH_READY;
        if claim.owned > 0 || claim.wanted > 0 {
            claims.push(claim);
        }
    }
    let (own, on_node) = (roster.cores.len(), roster.cores.on_node());
    let reserve = reserve.map_or(own.div_ceil(8), |reserve| reserve.min(on_node) * own / on_node);
    divide(&mut claims, (own - reserve).max(1).min(own));
    for claim in &claims {
        for _ in claim.owned..roster.pools[&claim.pool].share.owned {
            roster.cores.transfer(Some(claim.pool), None);
        }
    }
    for claim in &claims {
        for _ in roster.pools[&claim.pool].share.owned..claim.owned {
            roster.cores.transfer(None, Some(claim.pool));
        }
        roster.change(claim.pool).share.owned = claim.owned;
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
