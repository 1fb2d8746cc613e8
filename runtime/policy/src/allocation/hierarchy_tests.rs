//! Placement on machines with several levels.

use std::time::{Duration, Instant};

use manx_types::caches::{CacheInstance, CacheLevel};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn set(list: &str) -> CoreSet {
    list.parse().unwrap()
}

/// The counts are for the whole machine. Each divides the larger ones.
#[derive(Clone, Copy, Debug)]
struct Shape {
    sockets: usize,
    nodes: usize,
    l3s: usize,
    physical_cores: usize,
    threads: usize,
    /// Whether siblings have consecutive numbers, and not numbers half of the machine apart.
    are_siblings_adjacent: bool,
}

impl Shape {
    fn new([sockets, nodes, l3s, physical_cores, threads]: [usize; 5]) -> Self {
        Self { sockets, nodes, l3s, physical_cores, threads, are_siblings_adjacent: false }
    }

    fn without(self, offline: CoreSet) -> Topology {
        let all = (0..self.physical_cores * self.threads).map(CoreId);
        let mut topology = Topology::flat(all.collect::<CoreSet>() - offline);
        let parts = |count: usize| {
            let mut parts = vec![CoreSet::default(); count];
            for core in topology.online.iter() {
                let physical = match self.are_siblings_adjacent {
                    true => core.0 / self.threads,
                    false => core.0 % self.physical_cores,
                };
                parts[physical * count / self.physical_cores] |= CoreSet::of(core);
            }
            parts.into_iter().enumerate().filter(|(_, cores)| !cores.is_empty())
        };
        topology.sockets = parts(self.sockets).map(|it| it.1).collect();
        topology.nodes = parts(self.nodes).collect();
        topology.caches.instances[CacheLevel::L3 as usize] =
            parts(self.l3s).map(|(_, cores)| CacheInstance { id: None, cores }).collect();
        for (_, threads) in parts(self.physical_cores) {
            topology.siblings.extend(threads.iter().map(|core| (core, threads)));
        }
        let socket = |node| node * self.sockets / self.nodes;
        for (from, to) in (0..self.nodes).flat_map(|from| (0..self.nodes).map(move |to| (from, to)))
        {
            let other = if socket(from) == socket(to) { 12 } else { 21 };
            topology.distances.insert((from, to), if from == to { 10 } else { other });
        }
        topology
    }
}

fn machine(counts: [usize; 5]) -> Topology {
    Shape::new(counts).without(CoreSet::default())
}

fn request(count: usize, previous: CoreSet) -> PrimaryRequest {
    let constraints = Constraints { allowed: CoreSet::ALL, ..Constraints::default() };
    PrimaryRequest { demand: Demand::Count(count), constraints, previous, worn: CoreSet::default() }
}

/// Each Primary is a count, and the cores that it had.
fn given(topology: &Topology, housekeeping: &str, primaries: &[(usize, &str)]) -> Vec<String> {
    let requests = Requests {
        housekeeping: set(housekeeping),
        primaries: primaries.iter().map(|&(count, had)| request(count, set(had))).collect(),
        ..Requests::default()
    };
    allocate(topology, &requests).primaries.iter().map(CoreSet::to_string).collect()
}

#[test]
fn small_primaries_share_an_l3_and_leave_the_others_whole() {
    let topology = machine([1, 1, 4, 16, 1]);
    assert_eq!(given(&topology, "0", &[(2, "")]), ["1-2"]);
    assert_eq!(given(&topology, "0", &[(2, "1-2"), (2, ""), (2, "")]), ["1-2", "4-5", "6-7"]);
    assert_eq!(given(&topology, "0", &[(7, "")]), ["1-7"]);
}

#[test]
fn the_large_choose_first_unless_cores_are_short() {
    let topology = machine([2, 2, 2, 16, 1]);
    assert_eq!(given(&topology, "", &[(4, ""), (4, ""), (8, "")]), ["8-11", "12-15", "0-7"]);
    assert_eq!(given(&topology, "", &[(2, ""), (16, "")]), ["0-1", "2-15"]);
}

#[test]
fn a_primary_that_needs_two_sockets_of_a_ring_gets_neighbours() {
    let mut ring = machine([4, 4, 4, 16, 1]);
    ring.distances.extend([(0, 2), (2, 0), (1, 3), (3, 1)].map(|pair| (pair, 31)));
    assert_eq!(given(&ring, "4,12", &[(7, "")]), ["0-3,5-7"]);
    assert_eq!(given(&ring, "4-7,12-13", &[(6, "")]), ["0-3,14-15"]);
}

#[test]
fn distances_keep_a_primary_in_one_socket_where_sockets_are_unknown() {
    let mut topology = machine([2, 8, 2, 32, 1]);
    (topology.sockets, topology.caches) = Default::default();
    assert_eq!(given(&topology, "4-11,16,20,24,28", &[(10, "")]), ["17-19,21-23,25-27,29"]);
}

#[test]
fn a_primary_that_grows_stays_where_it_is_unless_it_would_straddle() {
    let topology = machine([2, 2, 4, 16, 1]);
    assert_eq!(given(&topology, "", &[(3, "13-14")]), ["12-14"]);
    assert_eq!(given(&topology, "8,12", &[(4, "13-15")]), ["9,13-15"]);
    assert_eq!(given(&topology, "8", &[(8, "13-15")]), ["0-7"]);
}

#[test]
fn on_a_hybrid_cpu_primaries_get_the_fast_cores_and_harvest_the_slow() {
    let mut topology = Topology::flat(set("0-11"));
    topology.efficiency_cores = set("0-3,8-11");
    topology.caches.instances[CacheLevel::L2 as usize] =
        ["0-3", "8-11"].map(|it| CacheInstance { id: None, cores: set(it) }).into();
    assert_eq!(given(&topology, "", &[(4, "")]), ["4-7"]);
    assert_eq!(given(&topology, "0", &[(8, "")]), ["4-11"]);
    let requests = Requests { harvest_cores: Some(7), ..Requests::default() };
    assert!(topology.efficiency_cores.covers(allocate(&topology, &requests).dedicated));
}

#[test]
fn separate_cores_are_no_siblings_however_they_are_numbered() {
    let shape = Shape { are_siblings_adjacent: true, ..Shape::new([2, 2, 2, 8, 2]) };
    let topology = shape.without(CoreSet::default());
    assert_eq!(separate_cores(&topology, topology.online, 3), set("0,2,4"));
    assert_eq!(separate_cores(&topology, set("0-5"), 4), set("0-2,4"));
}

/// The bounds allow for a busy machine, and a build with no optimization.
#[test]
fn planning_220_workloads_is_quick_and_a_round_with_no_change_is_far_quicker() {
    for (counts, size, bound) in [([2, 8, 2, 112, 2], 2, 2), ([16, 32, 16, 960, 2], 16, 20)] {
        let topology = machine(counts);
        let timed = |requests: &Requests| {
            let began = Instant::now();
            (allocate(&topology, requests), began.elapsed())
        };
        let mut requests = Requests {
            primaries: vec![request(size, CoreSet::default()); 110],
            harvests: vec![request(0, CoreSet::default()).constraints; 110],
            ..Requests::default()
        };
        let (first, from_nothing) = timed(&requests);
        requests.primaries = first.primaries.iter().map(|&cores| request(size, cores)).collect();
        requests.previous_dedicated = first.dedicated;
        let unchanged = (0..5).map(|_| timed(&requests).1).min().unwrap();
        println!("{} CPUs: {from_nothing:?}, then {unchanged:?}", topology.online.len());
        assert!(from_nothing < Duration::from_secs(bound), "{from_nothing:?}");
        assert!(unchanged < from_nothing / 4, "{unchanged:?} after {from_nothing:?}");
    }
}

fn any_machine() -> impl Strategy<Value = Topology> {
    let parts = || prop::sample::select(vec![1, 2, 4]);
    let shape = (1..=3_usize, parts(), parts(), 1..=3_usize, 1..=2_usize, any::<bool>());
    (shape, prop::collection::vec(1..96_usize, 0..6)).prop_map(|(shape, offline)| {
        let (sockets, nodes, l3s, cores, threads, are_siblings_adjacent) = shape;
        let counts = [sockets, sockets * nodes, sockets * l3s, sockets * 4 * cores, threads];
        let shape = Shape { are_siblings_adjacent, ..Shape::new(counts) };
        shape.without(offline.into_iter().map(CoreId).collect())
    })
}

fn levels(topology: &Topology) -> [Vec<CoreSet>; 4] {
    [
        topology.sockets.clone(),
        topology.nodes.values().copied().collect(),
        topology.caches.sharers(CacheLevel::L3).collect(),
        topology.siblings.values().copied().collect(),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// In each round one Primary may leave, and one comes.
    #[test]
    fn a_newcomer_straddles_no_level_that_had_room_and_moves_nobody(
        topology in any_machine(),
        rounds in prop::collection::vec(
            (prop::option::of(0..8_usize), prop_oneof![1..5_usize, 1..30_usize], 0..96_usize),
            1..10,
        ),
    ) {
        let housekeeping = set("0");
        let mut running = Vec::<CoreSet>::new();
        for (leaver, count, last_core) in rounds {
            if let Some(leaver) = leaver.filter(|&it| it < running.len()) {
                running.remove(leaver);
            }
            let free = topology.online - housekeeping - running.iter().copied().collect();
            if count > free.len() {
                continue;
            }
            let mut newcomer = request(count, CoreSet::default());
            newcomer.constraints.recent = CoreSet::of(CoreId(last_core));
            let stayers = running.iter().map(|&cores| request(cores.len(), cores));
            let primaries = [newcomer].into_iter().chain(stayers).collect();
            let requests = Requests { housekeeping, primaries, ..Requests::default() };
            let given = allocate(&topology, &requests).primaries;
            prop_assert_eq!(&given[1..], &running);
            prop_assert!(given[0].len() == count && free.covers(given[0]));
            for level in levels(&topology) {
                let had_room = level.iter().any(|&domain| (domain & free).len() >= count);
                prop_assert_eq!(level.iter().any(|domain| domain.covers(given[0])), had_room);
            }
            running = given;
        }
    }
}
