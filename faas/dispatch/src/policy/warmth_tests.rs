use manx_policy::tiles::states::StatesTable;

use super::world::{lone_policy, settings};
use super::*;

const MS: Duration = Duration::from_millis(1);

/// Each pool has one handler, of the same number.
fn policy(leaders: &[usize]) -> Policy {
    let mut policy = lone_policy(leaders.len(), settings(), 1000);
    policy.follow_warmth(leaders.iter().copied().map(CoreId).collect(), 16);
    for pool in 1..=8 {
        assert!(policy.warm(PoolId(pool)));
        policy.spawned(PoolId(pool), HandlerId(pool));
    }
    policy.plan(&mut Vec::new());
    policy
}

fn cores_in(policy: &mut Policy) -> Vec<usize> {
    let mut decisions = Vec::new();
    policy.plan(&mut decisions);
    let core = |it| if let Decision::Run { core, .. } = it { Some(core.0) } else { None };
    decisions.into_iter().filter_map(core).collect()
}

fn start(policy: &mut Policy, pool: u64) -> usize {
    let ticket = Ticket { depth: Reverse(0), deadline: policy.roster.now, call: CallId(pool) };
    policy.submit(PoolId(pool), ticket);
    cores_in(policy)[0]
}

fn finish(policy: &mut Policy, pool: u64, core: usize, running: Duration) {
    policy.seen_on(HandlerId(pool), CoreId(core));
    policy.finished(HandlerId(pool), Sample { running, ..Sample::default() });
}

fn call(policy: &mut Policy, pool: u64) -> usize {
    let core = start(policy, pool);
    finish(policy, pool, core, MS);
    core
}

#[test]
fn large_tiles_are_kept_apart_and_each_function_returns_to_its_own() {
    let mut policy = policy(&[0, 1]);
    policy.set_tiles(&[(1, 12), (2, 12), (3, 4), (4, 4)], None);
    let round = [1, 2, 3, 4, 4, 3, 2, 1].map(|pool| call(&mut policy, pool));
    assert_eq!(round, [0, 1, 0, 1, 1, 0, 1, 0]);
}

#[test]
fn siblings_have_one_table() {
    let mut policy = policy(&[0, 0, 2]);
    policy.set_tiles(&[(1, 16), (2, 16)], None);
    assert_eq!([1, 2].map(|pool| call(&mut policy, pool)), [0, 2]);
}

#[test]
fn the_table_follows_where_a_call_really_ran() {
    let mut policy = policy(&[0, 1, 2]);
    assert_eq!(start(&mut policy, 1), 0);
    finish(&mut policy, 1, 2, MS);
    assert_eq!(call(&mut policy, 1), 2);
    let found = policy.roster.warmth.unwrap().estimate(CoreId(0), PoolId(1), &Default::default());
    assert_eq!(found.warmth, 0.0);
}

#[test]
fn the_modules_tables_replace_the_dispatchers_own() {
    let mut policy = policy(&[0, 1]);
    assert_eq!(call(&mut policy, 1), 0);
    policy.set_tiles(&[], Some(700));
    let mut table = StatesTable::new(0xffff);
    table.activate(701, 4);
    policy.set_table(CoreId(1), table);
    assert_eq!(start(&mut policy, 1), 1);
    assert!(policy.needs_steering(HandlerId(1)));
}

#[test]
fn a_warm_core_is_waited_for_until_an_idle_one_steals_the_call() {
    let mut policy = policy(&[0, 1]);
    for (pool, warmth, running) in [(1, 0.0, 5), (1, 1.0, 2), (2, 1.0, 1)] {
        policy.roster.pool_mut(PoolId(pool)).footprint.run_times.observe(warmth, running * MS);
    }
    for pool in [1, 2] {
        start(&mut policy, pool);
        finish(&mut policy, pool, 0, MS);
    }
    assert_eq!([2, 1].map(|pool| start(&mut policy, pool)), [0, 0]);
    assert!(policy.is_queued(HandlerId(1)) && policy.needs_ticks());
    policy.set_time(2 * MS);
    assert!(cores_in(&mut policy).is_empty());
    policy.set_time(4 * MS);
    assert_eq!(cores_in(&mut policy), [1]);
}
