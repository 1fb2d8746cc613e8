use std::collections::BTreeMap;
use std::time::Duration;

use manx_types::{CoreId, CoreSet, Khz};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::frequencies::{FrequencyTable, PowerLaw};
use super::history::{Forecast, TimeEstimate};
use super::{Boosts, JobId, Pacer, Step};

const MS: Duration = Duration::from_millis(1);

/// 1, 1.5, 2 and 3 GHz, on cores of one thread.
pub(super) fn frequencies(cores: usize) -> FrequencyTable {
    let frequencies = [1_000_000, 1_500_000, 2_000_000, 3_000_000].map(Khz);
    FrequencyTable {
        machine: String::new(),
        levels: FrequencyTable::levels(&frequencies, &PowerLaw::default()),
        units: (0..cores).map(|core| CoreSet::of(CoreId(core))).collect(),
        switch_us: 0,
    }
}

pub(super) fn forecast(ms: u32) -> Forecast {
    let seconds = f64::from(ms) / 1e3;
    Forecast {
        running: TimeEstimate { mean: seconds, high: seconds },
        sensitivity: 1.0,
        ..Forecast::default()
    }
}

struct Harness {
    pacer: Pacer,
    now: Duration,
    mhz: BTreeMap<usize, u32>,
}

impl Harness {
    /// After a quiet period, so every core is in the slowest pool.
    fn with(frequencies: FrequencyTable, cores: usize) -> Self {
        let pacer =
            Pacer::new(frequencies.into(), (0..cores).map(CoreId).collect(), Duration::ZERO);
        let mut harness = Self { pacer, now: Duration::ZERO, mhz: BTreeMap::new() };
        harness.wait(2000);
        harness.wait(20);
        harness
    }

    fn new(cores: usize) -> Self {
        Self::with(frequencies(cores), cores)
    }

    fn wait(&mut self, ms: u32) -> Vec<Step> {
        let mut steps = Vec::new();
        self.now += ms * MS;
        self.pacer.set_time(self.now);
        self.pacer.plan(&mut steps);
        for setting in self.pacer.take_settings().into_iter().flatten() {
            self.mhz.extend(setting.cores.iter().map(|core| (core.0, setting.khz.0 / 1000)));
        }
        steps
    }

    fn call(&mut self, id: u64, ms: u32, within_ms: u32) -> Vec<Step> {
        assert!(self.pacer.submit(JobId(id), self.now + within_ms * MS, forecast(ms)));
        self.wait(0)
    }

    fn speeds(&self) -> Vec<u32> {
        self.mhz.values().copied().collect()
    }
}

fn run(job: u64, core: usize) -> Step {
    Step::Run { job: JobId(job), core: CoreId(core) }
}

#[test]
fn a_call_with_slack_runs_slowly_and_one_with_none_is_refused() {
    let mut harness = Harness::new(1);
    assert_eq!((harness.call(1, 10, 50), harness.speeds()), (vec![run(1, 0)], vec![1000]));
    assert!(!harness.pacer.submit(JobId(2), harness.now + 9 * MS, forecast(10)));
    harness.wait(30);
    assert_eq!(harness.pacer.finished(JobId(1)).unwrap().slowness.round(), 2.0);
}

#[test]
fn a_more_urgent_call_takes_the_core_and_gives_it_back_when_it_blocks() {
    let mut harness = Harness::new(1);
    harness.call(1, 100, 1000);
    assert_eq!(harness.call(2, 10, 50), [Step::Hold { job: JobId(1) }, run(2, 0)]);
    harness.pacer.blocked(JobId(2));
    assert_eq!(harness.wait(1), [run(1, 0)]);
    harness.pacer.woke(JobId(2), true);
    assert_eq!(harness.wait(1), [Step::Hold { job: JobId(1) }, run(2, 0)]);
}

#[test]
fn boosting_takes_the_call_then_its_queue_then_the_top() {
    // The first has 30 ms of the core, which counts as 45.
    for (within_ms, while_waiting, boosts) in [
        (80, 1000, Boosts::default()),
        (66, 1000, Boosts { call: 1, ..Boosts::default() }),
        (52, 1500, Boosts { queue: 1, ..Boosts::default() }),
        (41, 3000, Boosts { top: 1, ..Boosts::default() }),
    ] {
        let mut harness = Harness::new(1);
        harness.call(1, 10, 40);
        harness.call(2, if within_ms == 41 { 30 } else { 10 }, within_ms);
        harness.pacer.finished(JobId(2));
        assert_eq!((harness.speeds()[0], harness.pacer.take_boosts()), (while_waiting, boosts));
    }
}

#[test]
fn a_call_that_overruns_is_boosted_before_its_deadline_and_the_core_falls_back() {
    let mut harness = Harness::new(1);
    harness.call(1, 10, 100);
    let deadline = harness.now + 100 * MS;
    while harness.speeds() != [3000] {
        harness.now = harness.pacer.next_review();
        harness.wait(0);
    }
    assert!(harness.now + 15 * MS < deadline, "{:?}", deadline.checked_sub(harness.now));
    harness.pacer.finished(JobId(1));
    harness.wait(0);
    assert_eq!(harness.speeds(), [3000]);
    harness.wait(11);
    assert_eq!(harness.speeds(), [1000]);
}

#[test]
fn ordinary_calls_get_the_top_in_whole_cores_and_paced_ones_make_way() {
    let units = ["0,2", "1,3"].map(|list| list.parse().unwrap()).into();
    let mut harness = Harness::with(FrequencyTable { units, ..frequencies(0) }, 4);
    let [Step::Run { core, .. }] = harness.call(1, 10, 100)[..] else { panic!("it runs") };
    harness.pacer.set_taken(CoreSet::of(core));
    assert!(matches!(harness.wait(0)[..], [Step::Run { core: other, .. }] if other != core));
    let fast = |thread: usize| if thread % 2 == core.0 % 2 { 3000 } else { 1000 };
    assert_eq!(harness.speeds(), [0, 1, 2, 3].map(fast));
    harness.pacer.set_taken("0-3".parse().unwrap());
    assert_eq!(harness.wait(0), [Step::Dismiss { job: JobId(1) }]);
}

#[test]
fn a_boost_follows_a_call_that_the_kernel_has_moved() {
    let mut harness = Harness::new(2);
    let [Step::Run { core, .. }] = harness.call(1, 100, 120)[..] else { panic!("it runs") };
    let other = 1 - core.0;
    harness.pacer.seen_on(JobId(1), CoreId(other));
    assert_eq!((harness.wait(0), harness.wait(11)), (vec![], vec![]));
    assert_eq!([harness.mhz[&core.0], harness.mhz[&other]], [1000, 3000]);
    harness.call(2, 10, 1000);
    harness.pacer.seen_on(JobId(1), core);
    assert_eq!(harness.wait(0), [run(1, other)]);
}

#[test]
fn tight_calls_earn_a_faster_pool_at_the_next_refreshes() {
    let mut harness = Harness::new(3);
    for id in 0..600 {
        harness.call(id, 10, 14);
        harness.wait(10);
        harness.pacer.finished(JobId(id));
    }
    harness.wait(0);
    harness.wait(20);
    assert_eq!(
        harness.speeds().iter().filter(|&&mhz| mhz == 1000).count(),
        2,
        "{:?}",
        harness.speeds()
    );
    harness.pacer.take_boosts();
    harness.call(600, 10, 14);
    harness.pacer.finished(JobId(600));
    assert_eq!(harness.pacer.take_boosts(), Boosts::default());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..Default::default() })]

    #[test]
    fn no_two_calls_share_a_thread_and_none_is_left_waiting_for_nothing(
        cores in 1..5_usize,
        events in prop::collection::vec((0..6_u8, 0..12_u64, 1..400_u32), 1..200),
    ) {
        let mut harness = Harness::new(cores);
        let (mut ready, mut blocked) = (BTreeMap::<JobId, Option<CoreId>>::new(), Vec::new());
        let mut taken = CoreSet::default();
        for (kind, id, amount) in events {
            let id = JobId(id);
            match (kind, ready.contains_key(&id), blocked.contains(&id)) {
                (0..=2, false, false) => {
                    let due = harness.now + amount * MS;
                    ready.extend(harness.pacer.submit(id, due, forecast(amount % 50 + 1)).then_some((id, None)));
                }
                (0..=2, false, true) => {
                    harness.pacer.woke(id, kind > 0);
                    blocked.retain(|&other| other != id);
                    ready.insert(id, (kind == 0).then_some(CoreId(usize::MAX)));
                }
                (3, true, _) => {
                    harness.pacer.blocked(id);
                    ready.remove(&id);
                    blocked.push(id);
                }
                (4, true, _) => drop((harness.pacer.finished(id), ready.remove(&id))),
                (5, ..) => {
                    taken = (0..cores).filter(|core| amount >> core & 3 == 3).map(CoreId).collect();
                    harness.pacer.set_taken(taken);
                }
                _ => {}
            }
            for step in harness.wait(amount % 40) {
                let before = match step {
                    Step::Run { job, core } => ready.insert(job, Some(core)),
                    Step::Hold { job } => ready.insert(job, None).filter(Option::is_some),
                    Step::Dismiss { job } => ready.remove(&job),
                };
                prop_assert!(before.is_some(), "{step:?}");
            }
            let used: CoreSet = ready.values().flatten().copied().collect();
            prop_assert_eq!(used.len(), ready.values().flatten().count());
            prop_assert!(!used.intersects(taken) && ready.is_empty() == used.is_empty());
            prop_assert!(taken.iter().all(|core| harness.mhz[&core.0] == 3000));
            prop_assert!(harness.pacer.next_review() > harness.now);
        }
    }
}
