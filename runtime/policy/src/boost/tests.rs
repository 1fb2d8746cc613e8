use std::collections::BTreeMap;

use manx_types::{CoreId, CoreSet, Khz};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::calendar::{WEEK_SECONDS, WeekTime};
use super::governor::{BoostLimits, Candidate, Decision, Governor, Inputs, Priority, Reading, Reason};
use super::history::PowerDraw;
use super::shares::{Coordinator, Forecast, Lease, Member, RackLimits, divide};



const LEASE: u32 = 4;
const RACK: RackLimits = RackLimits { limit_watts: 2000, servers: 4, lease_seconds: LEASE as f64 };

fn forecast(regular_watts: u32, wanted_watts: u32) -> Forecast {
    Forecast { regular_watts, wanted_watts }
}

fn terms(allowance_seconds: f64) -> BoostLimits {
    BoostLimits::new(Khz(3_300_000), Khz(4_000_000), 10.0, allowance_seconds)
}

fn want(key: u64, priority: Priority, cores: &str) -> Candidate {
    let cores: CoreSet = cores.parse().unwrap();
    let physical_cores = cores.len() as f64;
    Candidate { key, priority, cores, physical_cores, busy: 1.0, starts_in_seconds: 0 }
}

fn inputs(now: u32, watts: f64, wants: &[Candidate]) -> Inputs<'_> {
    Inputs {
        now: now.into(),
        at: WeekTime::new(now),
        reading: Some(Reading { watts, lag_seconds: 0.0 }),
        share_watts: Some(500.0),
        wants,
        reserved: &[],
    }
}

fn decide(governor: &mut Governor, terms: &BoostLimits, inputs: &Inputs<'_>) -> Vec<Decision> {
    let mut verdicts = Vec::new();
    governor.decide(terms, inputs, &mut verdicts);
    verdicts
}

#[test]
fn the_papers_rack_of_1300_watts_is_divided_into_600_and_700() {
    assert_eq!(divide(1300, &[forecast(400, 50), forecast(300, 100)]), [600, 700]);
}

#[test]
fn a_schedule_is_served_first_and_cut_last() {
    let (mut governor, terms) = (Governor::default(), terms(1000.0));
    let wants = [want(1, Priority::Metric, "0-3"), want(2, Priority::Schedule, "4-7")];
    let mut mhz = |now, watts| {
        let verdicts = decide(&mut governor, &terms, &inputs(now, watts, &wants));
        Vec::from_iter(verdicts.iter().map(|it| it.khz.map(|khz| khz.0 / 1000)))
    };
    assert_eq!(mhz(0, 300.0), [Some(4000), Some(4000)]);
    assert_eq!(mhz(1, 520.0), [Some(3600), Some(4000)]);
    assert_eq!(mhz(2, 520.0), [None, Some(3900)]);
}

#[test]
fn a_reservation_is_kept_from_other_requests() {
    let (mut governor, terms) = (Governor::default(), terms(1000.0));
    let reserved = &[(CoreSet::ALL, 1000.5)];
    let wants = [want(1, Priority::Metric, "0"), want(2, Priority::Schedule, "1")];
    let verdicts = decide(&mut governor, &terms, &Inputs { reserved, ..inputs(0, 300.0, &wants) });
    assert_eq!(verdicts[0].shortage, Some((Reason::Lifetime, 0.0)));
    assert!(verdicts[1].khz.is_some());
}

#[test]
fn last_weeks_peak_is_foreseen_and_then_refused() {
    let (mut governor, mut terms) = (Governor::default(), terms(1e6));
    terms.lookahead_seconds = 900;
    for (at, regular_watts) in [(600, 499.0), (900, 0.0)] {
        let draw = PowerDraw { regular_watts, wanted_watts: 0.0 };
        governor.history.record(WeekTime::new(at), draw, 300.0);
    }
    let wants = [want(1, Priority::Metric, "0-3")];
    let early = decide(&mut governor.clone(), &terms, &inputs(0, 300.0, &wants))[0];
    assert!(early.khz.is_some());
    assert_eq!(early.shortage, Some((Reason::PredictedPower, 601.0)));
    let then = decide(&mut governor, &terms, &inputs(600, 300.0, &wants))[0];
    assert_eq!(then, Decision { khz: None, shortage: Some((Reason::PredictedPower, 0.0)) });
}

struct Server {
    share: Lease,
    /// Its lease in etcd, and when it took that or last had an offer.
    seat: Option<(i64, u32)>,
    division: Coordinator,
}

#[derive(Clone, Copy)]
struct Card {
    member: Member,
    confirmed: u32,
    expiry: u32,
}

/// What etcd holds.
#[derive(Default)]
struct Board {
    /// By server.
    cards: BTreeMap<usize, Card>,
    offers: Option<(i64, BTreeMap<i64, u32>)>,
    revision: u32,
    leases: i64,
}

impl Board {
    fn keep(&mut self, is_alive: impl Fn(&Card) -> bool) {
        self.cards.retain(|_, card| is_alive(card));
        self.offers.take_if(|(owner, _)| self.cards.values().all(|it| it.member.id != *owner));
    }
}

impl Server {
    /// The steps of a server's turn, of which only the first `reached` get through.
    fn take_turn(&mut self, own: usize, board: &mut Board, now: u32, turn: (Forecast, u32)) {
        let (forecast, reached) = (Some(turn.0), turn.1);
        let lapsed = self.seat.take_if(|(_, then)| now >= *then + LEASE);
        // Revoking a lease may fail too.
        if let Some((id, _)) = lapsed.filter(|_| reached % 2 == 1) {
            board.keep(|card| card.member.id != id);
        }
        if reached == 0 || self.seat.is_none() && board.cards.contains_key(&own) {
            return;
        }
        let (id, then) = self.seat.get_or_insert_with(|| {
            (self.division, board.leases) = (Coordinator::default(), board.leases + 1);
            (board.leases, now)
        });
        let watts = self.share.watts(now.into()).unwrap_or(0);
        let member = Member { id: *id, forecast, watts, has_confirmed: false };
        let confirmed = board.cards.get(&own).map_or(0, |card| card.confirmed);
        let card = Card { member, confirmed, expiry: now + LEASE };
        board.cards.insert(own, card);
        if reached == 1 {
            return;
        }
        if board.offers.as_ref().is_none_or(|(coordinator, _)| coordinator == id) {
            let member =
                |it: &Card| Member { has_confirmed: it.confirmed == board.revision, ..it.member };
            let members = Vec::from_iter(board.cards.values().map(member));
            let offers = Some((*id, self.division.advance(&RACK, &members)));
            board.revision += u32::from(offers != board.offers);
            board.offers = offers;
        }
        if let Some(&watts) = board.offers.as_ref().and_then(|it| it.1.get(id)) {
            self.share.renew(watts, now.into());
            *then = now;
            if reached > 2 {
                let member = Member { watts, ..member };
                board.cards.insert(own, Card { member, confirmed: board.revision, ..card });
            }
        }
    }
}

/// Each spell gives every server's forecast and how far its turns get, and a length.
fn run_rack(spells: &[(Vec<(Forecast, u32)>, u32)]) -> Vec<Vec<u32>> {
    let server =
        |_| Server { share: Lease::new(RACK, 0.0), seat: None, division: Coordinator::default() };
    let (mut servers, mut board) = (Vec::from_iter((0..4).map(server)), Board::default());
    let turns = spells.iter().flat_map(|(turns, length)| (0..*length).map(move |_| turns));
    let mut shares = Vec::new();
    for (now, turns) in (0..).zip(turns) {
        board.keep(|card| now < card.expiry);
        for (own, &turn) in turns.iter().enumerate() {
            servers[own].take_turn(own, &mut board, now, turn);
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
        let (mut governor, mut terms) = (Governor::default(), terms(60_480.0));
        terms.horizon_seconds = 20_000.0;
        let all = [
            want(0, Priority::Metric, "0-1"),
            want(1, Priority::Deadline, "1-2"),
            want(2, Priority::Schedule, "2"),
            want(3, Priority::Metric, "3"),
        ];
        let (mut now, mut spent) = (0, [0; 4]);
        for (seconds, chosen, watts) in steps {
            let wants = Vec::from_iter(all.into_iter().filter(|it| (chosen >> it.key) & 1 == 1));
            let verdicts = decide(&mut governor, &terms, &inputs(now, watts, &wants));
            let granted = wants.iter().zip(verdicts).filter(|(_, verdict)| verdict.khz.is_some());
            now += seconds;
            for CoreId(core) in CoreSet::from_iter(granted.map(|(want, _)| want.cores)).iter() {
                spent[core] += seconds;
                prop_assert!(spent[core] <= 60_480 * (now / WEEK_SECONDS + 1));
            }
        }
    }
}
