use std::collections::BTreeMap;

use manx_types::{CoreId, CoreSet, Khz};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::calendar::{WEEK_SECONDS, WeekTime};
use super::governor::{
    BoostLimits, Candidate, Decision, Governor, Inputs, Priority, Reading, Reason,
};
use super::history::PowerDraw;
use super::limiter::Backstop;
use super::shares::{Coordinator, Forecast, Lease, Member, RackLimits, divide};

const LEASE: u32 = 4;
const RACK: RackLimits = RackLimits { limit_watts: 2000, servers: 4, lease_seconds: LEASE as f64 };

fn forecast(regular_watts: u32, wanted_watts: u32) -> Forecast {
    Forecast { regular_watts, wanted_watts }
}

fn limits(allowance_seconds: f64) -> BoostLimits {
    BoostLimits::new(Khz(3_300_000), Khz(4_000_000), 10.0, allowance_seconds)
}

fn candidate(key: u64, priority: Priority, cores: &str) -> Candidate {
    let cores: CoreSet = cores.parse().unwrap();
    let physical_cores = cores.len() as f64;
    Candidate { key, priority, cores, physical_cores, busy: 1.0, starts_in_seconds: 0 }
}

fn inputs(now: u32, watts: f64, candidates: &[Candidate]) -> Inputs<'_> {
    Inputs {
        now: now.into(),
        at: WeekTime::new(now),
        reading: Some(Reading { watts, lag_seconds: 0.0 }),
        share_watts: Some(500.0),
        backstop: Backstop::Absent,
        candidates,
        reserved: &[],
    }
}

fn decide(governor: &mut Governor, limits: &BoostLimits, inputs: &Inputs<'_>) -> Vec<Decision> {
    let mut decisions = Vec::new();
    governor.decide(limits, inputs, &mut decisions);
    decisions
}

#[test]
fn the_papers_rack_of_1300_watts_is_divided_into_600_and_700() {
    assert_eq!(divide(1300, &[forecast(400, 50), forecast(300, 100)]), [600, 700]);
}

#[test]
fn a_schedule_is_served_first_and_cut_last() {
    let (mut governor, limits) = (Governor::default(), limits(1000.0));
    let candidates =
        [candidate(1, Priority::Metric, "0-3"), candidate(2, Priority::Schedule, "4-7")];
    let mut mhz = |now, watts| {
        let decisions = decide(&mut governor, &limits, &inputs(now, watts, &candidates));
        Vec::from_iter(decisions.iter().map(|it| it.khz.map(|khz| khz.0 / 1000)))
    };
    assert_eq!(mhz(0, 300.0), [Some(4000), Some(4000)]);
    assert_eq!(mhz(1, 520.0), [Some(3600), Some(4000)]);
    assert_eq!(mhz(2, 520.0), [None, Some(3900)]);
}

#[test]
fn a_reservation_is_kept_from_other_requests() {
    let (mut governor, limits) = (Governor::default(), limits(1000.0));
    let reserved = &[(CoreSet::ALL, 1000.5)];
    let candidates = [candidate(1, Priority::Metric, "0"), candidate(2, Priority::Schedule, "1")];
    let decisions =
        decide(&mut governor, &limits, &Inputs { reserved, ..inputs(0, 300.0, &candidates) });
    assert_eq!(decisions[0].shortage, Some((Reason::Lifetime, 0.0)));
    assert!(decisions[1].khz.is_some());
}

#[test]
fn last_weeks_peak_is_foreseen_and_then_refused() {
    let (mut governor, mut limits) = (Governor::default(), limits(1e6));
    limits.lookahead_seconds = 900;
    for (at, regular_watts) in [(600, 499.0), (900, 0.0)] {
        let draw = PowerDraw { regular_watts, wanted_watts: 0.0 };
        governor.history.record(WeekTime::new(at), draw, 300.0);
    }
    let candidates = [candidate(1, Priority::Metric, "0-3")];
    let early = decide(&mut governor.clone(), &limits, &inputs(0, 300.0, &candidates))[0];
    assert!(early.khz.is_some());
    assert_eq!(early.shortage, Some((Reason::PredictedPower, 601.0)));
    let then = decide(&mut governor, &limits, &inputs(600, 300.0, &candidates))[0];
    assert_eq!(then, Decision { khz: None, shortage: Some((Reason::PredictedPower, 0.0)) });
}

struct Server {
    share: Lease,
    /// Its lease in etcd, and when it took that or last had an offer.
    session: Option<(i64, u32)>,
    coordinator: Coordinator,
}

#[derive(Clone, Copy)]
struct Entry {
    member: Member,
    confirmed: u32,
    expiry: u32,
}

/// What etcd holds.
#[derive(Default)]
struct Etcd {
    /// By server.
    entries: BTreeMap<usize, Entry>,
    offers: Option<(i64, BTreeMap<i64, u32>)>,
    revision: u32,
    leases: i64,
}

impl Etcd {
    fn keep(&mut self, is_alive: impl Fn(&Entry) -> bool) {
        self.entries.retain(|_, entry| is_alive(entry));
        self.offers.take_if(|(owner, _)| self.entries.values().all(|it| it.member.id != *owner));
    }
}

impl Server {
    /// The steps of a server's turn, of which only the first `reached` get through to etcd.
    fn take_turn(&mut self, own: usize, etcd: &mut Etcd, now: u32, turn: (Forecast, u32)) {
        let (forecast, reached) = (Some(turn.0), turn.1);
        let lapsed = self.session.take_if(|(_, then)| now >= *then + LEASE);
        // Revoking a lease may fail too.
        if let Some((id, _)) = lapsed.filter(|_| reached % 2 == 1) {
            etcd.keep(|entry| entry.member.id != id);
        }
        if reached == 0 || self.session.is_none() && etcd.entries.contains_key(&own) {
            return;
        }
        let (id, then) = self.session.get_or_insert_with(|| {
            (self.coordinator, etcd.leases) = (Coordinator::default(), etcd.leases + 1);
            (etcd.leases, now)
        });
        let watts = self.share.watts(now.into()).unwrap_or(0);
        let member = Member { id: *id, forecast, watts, has_confirmed: false };
        let confirmed = etcd.entries.get(&own).map_or(0, |entry| entry.confirmed);
        let entry = Entry { member, confirmed, expiry: now + LEASE };
        etcd.entries.insert(own, entry);
        if reached == 1 {
            return;
        }
        if etcd.offers.as_ref().is_none_or(|(coordinator, _)| coordinator == id) {
            let member =
                |it: &Entry| Member { has_confirmed: it.confirmed == etcd.revision, ..it.member };
            let members = Vec::from_iter(etcd.entries.values().map(member));
            let offers = Some((*id, self.coordinator.advance(&RACK, &members)));
            etcd.revision += u32::from(offers != etcd.offers);
            etcd.offers = offers;
        }
        if let Some(&watts) = etcd.offers.as_ref().and_then(|it| it.1.get(id)) {
            self.share.renew(watts, now.into());
            *then = now;
            if reached > 2 {
                let member = Member { watts, ..member };
                etcd.entries.insert(own, Entry { member, confirmed: etcd.revision, ..entry });
            }
        }
    }
}

/// Each spell gives every server's forecast and how far its turns get, and a length.
fn run_rack(spells: &[(Vec<(Forecast, u32)>, u32)]) -> Vec<Vec<u32>> {
    let server = |_| Server {
        share: Lease::new(RACK, 0.0),
        session: None,
        coordinator: Coordinator::default(),
    };
    let (mut servers, mut etcd) = (Vec::from_iter((0..4).map(server)), Etcd::default());
    let turns = spells.iter().flat_map(|(turns, length)| (0..*length).map(move |_| turns));
    let mut shares = Vec::new();
    for (now, turns) in (0..).zip(turns) {
        etcd.keep(|entry| now < entry.expiry);
        for (own, &turn) in turns.iter().enumerate() {
            servers[own].take_turn(own, &mut etcd, now, turn);
            shares.push(servers.iter().map(|it| it.share.watts(now.into()).unwrap_or(0)).collect());
        }
    }
    shares
}

#[test]
fn shares_settle_on_the_division_and_fall_to_the_safe_one_without_a_coordinator() {
    let forecasts = [forecast(600, 300), forecast(200, 100), forecast(200, 0), forecast(200, 0)];
    let spell = |reached| (Vec::from(forecasts.map(|it| (it, reached))), 30);
    assert_eq!(run_rack(&[spell(3)]).pop().unwrap(), [1200, 400, 200, 200]);
    assert_eq!(run_rack(&[spell(3), spell(0)]).pop().unwrap(), [500; 4]);
}

fn any_turn() -> impl Strategy<Value = (Forecast, u32)> {
    let reached = prop_oneof![5 => Just(3), 2 => Just(0), 1 => 1..3_u32];
    ((0..900_u32, 0..400_u32).prop_map(|(regular, wanted)| forecast(regular, wanted)), reached)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(12), ..ProptestConfig::default() })]

    #[test]
    fn shares_in_force_never_exceed_the_racks_limit(
        spells in vec((vec(any_turn(), 4), 1..30_u32), 1..20),
    ) {
        for shares in run_rack(&spells) {
            prop_assert!(shares.iter().sum::<u32>() <= RACK.limit_watts, "{:?}", shares);
        }
    }

    #[test]
    fn no_core_is_boosted_for_more_than_its_weeks_have_allowed(
        steps in vec((1..=20_000_u32, 0..16_u8, 200.0..520.0), 1..300),
    ) {
        let (mut governor, mut limits) = (Governor::default(), limits(60_480.0));
        limits.horizon_seconds = 20_000.0;
        let all = [
            candidate(0, Priority::Metric, "0-1"),
            candidate(1, Priority::Deadline, "1-2"),
            candidate(2, Priority::Schedule, "2"),
            candidate(3, Priority::Metric, "3"),
        ];
        let (mut now, mut spent) = (0, [0; 4]);
        for (seconds, chosen, watts) in steps {
            let candidates = Vec::from_iter(all.into_iter().filter(|it| (chosen >> it.key) & 1 == 1));
            let decisions = decide(&mut governor, &limits, &inputs(now, watts, &candidates));
            let granted = candidates.iter().zip(decisions).filter(|(_, decision)| decision.khz.is_some());
            now += seconds;
            for CoreId(core) in CoreSet::from_iter(granted.map(|(candidate, _)| candidate.cores)).iter() {
                spent[core] += seconds;
                prop_assert!(spent[core] <= 60_480 * (now / WEEK_SECONDS + 1));
            }
        }
    }
}
