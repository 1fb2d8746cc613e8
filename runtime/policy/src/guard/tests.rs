use super::*;

const TICK: Duration = Duration::from_millis(250);
const MIB: f64 = 1_048_576.0;
const RELAXED: Throttle = Throttle { region_step: 0, threshold_us: 0, buffer_cores: 0 };
const LIMITS: Limits = Limits {
    cores: CoreLimits { configured: RELAXED, cores: 8, has_threshold: true, has_region: false },
    max_delay: Duration::from_micros(100),
    latency_target: Some(Duration::from_millis(1)),
    relax_after: Duration::from_secs(2),
    min_disk_bytes_per_second: 24 << 20,
};

struct Trial {
    guard: Guard,
    limits: Limits,
    tick: Duration,
    now: Duration,
    /// The latest state of each episode.
    episodes: BTreeMap<Duration, Episode>,
}

impl Default for Trial {
    fn default() -> Self {
        let (guard, now, episodes) = Default::default();
        Self { guard, limits: LIMITS, tick: TICK, now, episodes }
    }
}

impl Trial {
    fn observe(&mut self, seen: &[(Resource, Observation)], usage: &[(Resource, &str, f64)]) {
        self.now += self.tick;
        let mut all = Usage::new();
        for (resource, job, used) in usage {
            all.entry(resource.clone()).or_default().insert((*job).into(), *used);
        }
        let changed =
            self.guard.observe(&self.limits, self.now, seen.iter().cloned().collect(), &all);
        self.episodes.extend(changed.into_iter().map(|episode| (episode.began, episode)));
    }

    fn throttle(&self) -> Throttle {
        self.limits.cores.throttle(self.guard.core_step())
    }

    fn restraint(&self, job: &str) -> Restraint {
        let mut restraints = BTreeMap::new();
        self.guard.restrain(&self.limits, &mut restraints);
        restraints.remove(job).unwrap_or_default()
    }

    /// The throttle after each tick, for a Primary whose delay depends on the last throttle.
    fn run(&mut self, ticks: usize, state: impl Fn(Throttle) -> Observation) -> Vec<Throttle> {
        let tick = |_| {
            self.observe(
                &[(Resource::Cpu, state(self.throttle()))],
                &[(Resource::Cpu, "job", 1.0)],
            );
            self.throttle()
        };
        (0..ticks).map(tick).collect()
    }

    /// The MiB/s of a greedy job after each tenth of a second, beside a light one. `experience` is
    /// the Primary's, given the greedy job's rate.
    fn share(
        &mut self,
        resource: &Resource,
        ticks: usize,
        experience: impl Fn(f64) -> Observation,
    ) -> Vec<f64> {
        self.tick = Duration::from_millis(100);
        let rate = |trial: &Self| match trial.restraint("greedy") {
            restraint if restraint.is_frozen => 0.0,
            restraint => {
                restraint.caps.get(resource).map_or(1000.0, |&cap| cap as f64 / MIB).min(1000.0)
            }
        };
        let tick = |_| {
            let usage = [("greedy", rate(self) * MIB), ("light", 1000.0)];
            let mut usage = usage.map(|(job, used)| (resource.clone(), job, used));
            // The sensors list a frozen job under the CPU alone.
            if rate(self) == 0.0 {
                usage[0].0 = Resource::Cpu;
            }
            self.observe(&[(resource.clone(), experience(rate(self)))], &usage);
            assert_eq!(self.restraint("light"), Restraint::default());
            rate(self)
        };
        (0..ticks).map(tick).collect()
    }
}

fn mean_of(value: f64, events: f64) -> Observation {
    Observation { total: value * events, events, ..Observation::default() }
}

fn delay(us: u32) -> Observation {
    mean_of(us.into(), 100.0)
}

fn report(us: u64, queued_us: u32) -> Observation {
    Observation { worst_report: Some(Duration::from_micros(us)), ..delay(queued_us) }
}

fn disk() -> Resource {
    Resource::Disk("vda".into())
}

/// A disk that takes 200 µs for a request, and far longer once Harvest passes `knee` MiB/s.
fn disk_wait(knee: f64) -> impl Fn(f64) -> Observation {
    move |rate| mean_of(if rate > knee { 20_000.0 } else { 200.0 }, 50.0)
}

#[test]
fn it_raises_the_threshold_then_widens_the_buffer_then_pauses_and_relaxes_the_same_way() {
    let mut trial = Trial::default();
    let mut up = trial.run(10, |_| delay(150));
    up.dedup();
    let steps: Vec<_> = up.iter().map(|step| (step.threshold_us, step.buffer_cores)).collect();
    assert_eq!(steps, [(0, 0), (200, 0), (2000, 0), (2000, 2), (2000, 4), (2000, 8)]);
    let mut down = trial.run(60, |_| delay(10));
    down.dedup();
    down.reverse();
    assert_eq!(down, up);
}

#[test]
fn the_region_shrinks_before_any_core_is_withheld_however_bad_the_trouble() {
    let cores = CoreLimits { has_region: true, has_threshold: false, ..LIMITS.cores };
    let steps = |us| {
        let mut trial = Trial { limits: Limits { cores, ..LIMITS }, ..Trial::default() };
        [(); 3].map(|()| trial.run(2, |_| delay(us))[1]).map(|it| (it.region_step, it.buffer_cores))
    };
    assert_eq!(steps(150), [(1, 0), (2, 0), (2, 2)]);
    assert_eq!(steps(5000), [(2, 0), (2, 8), (2, 8)]);
}

#[test]
fn one_bad_window_changes_nothing_and_two_severe_ones_pause() {
    let mut trial = Trial::default();
    trial.run(1, |_| delay(5000));
    assert_eq!(trial.run(1, |_| delay(10)), [RELAXED]);
    assert_eq!(trial.run(2, |_| delay(5000))[1].buffer_cores, 8);
}

#[test]
fn it_settles_at_the_step_that_helps_and_probes_below_ever_more_rarely() {
    let hurt = |throttle: Throttle| delay(if throttle.buffer_cores < 2 { 200 } else { 20 });
    let later = Trial::default().run(2000, hurt).split_off(1000);
    assert!(later.iter().all(|throttle| throttle.buffer_cores <= 2));
    assert!((1..30).contains(&later.iter().filter(|throttle| throttle.buffer_cores < 2).count()));
}

#[test]
fn delay_that_a_pause_does_not_cure_is_tolerated_until_it_passes() {
    let mut trial = Trial::default();
    let overloaded = trial.run(100, |_| delay(2000));
    assert_eq!((overloaded[1].buffer_cores, overloaded[99]), (8, RELAXED));
    trial.run(20, |_| delay(10));
    assert_ne!(trial.run(2, |_| delay(150))[1], RELAXED);
}

#[test]
fn a_primary_that_reports_rarely_is_probed_ever_more_rarely_too() {
    let mut trial = Trial { tick: Duration::from_secs(3), ..Trial::default() };
    let throttles = trial.run(200, |it| report(if it == RELAXED { 1500 } else { 100 }, 0));
    assert!((1..20).contains(&throttles[100..].iter().filter(|&&it| it == RELAXED).count()));
}

#[test]
fn reports_outrank_the_delay_until_they_stop() {
    let mut trial = Trial::default();
    assert_eq!(trial.run(4, |_| report(900, 5000))[3], RELAXED);
    assert_eq!(trial.run(2, |_| report(1100, 0))[1].threshold_us, 200);
    assert_eq!(trial.run(30, |_| delay(0))[29].threshold_us, 200);
    assert_eq!(trial.run(20, |_| delay(0))[19], RELAXED);
}

#[test]
fn a_flood_that_was_there_first_is_capped_within_a_second_and_freed_when_the_primary_is_done() {
    let mut trial = Trial::default();
    assert!(trial.share(&disk(), 50, |_| Observation::default()).iter().all(|&it| it == 1000.0));
    assert_eq!(trial.share(&disk(), 10, disk_wait(30.0))[9], 24.0);
    assert_eq!(trial.share(&disk(), 15, |_| Observation::default())[14], 1000.0);
    let [episode] = Vec::from_iter(trial.episodes.values())[..] else {
        panic!("{:?}", trial.episodes)
    };
    assert_eq!((&episode.resource, episode.culprit.as_deref()), (&disk(), Some("greedy")));
    assert_eq!((episode.worst.value, episode.has_helped()), (20_000.0, Some(true)));
    assert!(episode.ended.is_some());
}

#[test]
fn a_cap_settles_under_the_disks_knee_and_seldom_passes_it() {
    for (knee, cap) in [(500.0, 384.0), (100.0, 96.0), (30.0, 24.0), (8.0, 6.0)] {
        let later = Trial::default().share(&disk(), 3000, disk_wait(knee)).split_off(1000);
        assert!(later.iter().all(|&rate| rate >= cap), "{knee}: {later:?}");
        assert!((1..30).contains(&later.iter().filter(|&&rate| rate > knee).count()), "{knee}");
    }
}

#[test]
fn mild_pressure_or_an_upper_bound_leaves_harvest_its_minimum() {
    let mild = |rate| mean_of(if rate > 0.0 { 400.0 } else { 200.0 }, 50.0);
    let bound = |rate| Observation { is_upper_bound: true, ..disk_wait(0.0)(rate) };
    assert_eq!(Trial::default().share(&disk(), 200, mild)[199], 24.0);
    assert_eq!(Trial::default().share(&disk(), 200, bound)[199], 24.0);
}

#[test]
fn a_primary_whose_own_requests_get_slower_does_not_hold_harvest_back_for_good() {
    let mut trial = Trial::default();
    trial.share(&disk(), 20, |_| mean_of(200.0, 50.0));
    let rates = trial.share(&disk(), 900, |_| mean_of(500.0, 50.0));
    assert_eq!((rates[100], rates[899]), (24.0, 1000.0));
}

#[test]
fn a_primary_that_syncs_every_five_seconds_is_soon_protected_between_its_syncs() {
    let mut trial = Trial::default();
    let mut cycle = || {
        let hurt = trial.restraint("greedy").caps.is_empty();
        trial.share(&disk(), 10, disk_wait(30.0));
        trial.share(&disk(), 40, |_| Observation::default());
        hurt
    };
    let hurt = Vec::from_iter((0..10).map(|_| cycle()));
    assert!(hurt[0] && !hurt[4..].contains(&true), "{hurt:?}");
}

#[test]
fn a_job_under_the_least_cap_is_not_blamed_for_mild_pressure_on_a_disk() {
    let disk = Resource::Disk("vda".into());
    let mut trial = Trial::default();
    for (wait_us, mib) in [(100.0, 0.0), (200.0, 2.0)] {
        for _ in 0..40 {
            let usage = [(disk.clone(), "job", mib * MIB)];
            trial.observe(&[(disk.clone(), mean_of(wait_us, 50.0))], &usage);
        }
    }
    assert!(trial.episodes.is_empty());
}

#[test]
fn the_networks_cap_settles_under_the_links_rate() {
    let queue = |rate| mean_of(if rate > 12.0 { 50_000.0 } else { 100.0 }, 1.0);
    let later = Trial::default().share(&Resource::Network, 3000, queue).split_off(1000);
    assert!(later.iter().all(|&rate| rate >= 8.0));
    assert!((1..4).contains(&later.iter().filter(|&&rate| rate > 12.0).count()));
}

#[test]
fn slow_instructions_end_in_freezing_the_job_that_streams_memory() {
    let mut trial = Trial::default();
    let cycles = |rate| mean_of(if rate > 0.0 { 2.0 } else { 1.0 }, 1e8);
    let rates = trial.share(&Resource::Cache, 50, cycles);
    assert!(rates[10..].contains(&0.0));
    let episode = trial.episodes.values().next().unwrap();
    assert_eq!((episode.action, episode.has_helped()), (Action::Freeze, Some(true)));
}

#[test]
fn a_missed_target_is_blamed_on_the_resource_under_pressure_or_on_nobody() {
    let mut trial = Trial::default();
    trial.observe(&[(Resource::Cpu, report(200_000, 0))], &[]);
    let episode = trial.episodes.pop_first().unwrap().1;
    assert_eq!((episode.culprit, episode.action), (None, Action::None));

    let mut trial = Trial::default();
    let stall = (Resource::Memory, mean_of(30.0, 1.0));
    let usage = [(Resource::Cpu, "spinner", 1.0), (Resource::Memory, "hog", 1e9)];
    trial.observe(std::slice::from_ref(&stall), &usage);
    trial.observe(&[(Resource::Cpu, report(200_000, 0))], &usage);
    let episode = trial.episodes.pop_first().unwrap().1;
    assert_eq!((episode.resource, episode.culprit.as_deref()), (Resource::Memory, Some("hog")));
}

#[test]
fn a_job_runs_for_a_fifth_of_the_time_however_much_it_is_wanted_frozen() {
    let mut timer = FreezeTimer::default();
    let frozen = (0..1000).filter(|&tick| timer.decide(true, Duration::from_millis(100) * tick));
    assert_eq!(frozen.count(), 800);
}
