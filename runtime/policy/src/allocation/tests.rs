use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn set(list: &str) -> CoreSet {
    list.parse().unwrap()
}

/// Two nodes of four physical cores. Thread n's sibling is n + 8.
fn machine() -> Topology {
    let mut topology = Topology::flat(set("0-15"));
    topology.nodes = [(0, set("0-3,8-11")), (1, set("4-7,12-15"))].into();
    for (core, siblings) in &mut topology.siblings {
        *siblings |= CoreSet::of(CoreId(core.0 ^ 8));
    }
    topology
}

fn constraints(allowed: &str) -> Constraints {
    Constraints { allowed: set(allowed), ..Constraints::default() }
}

fn request(demand: Demand, allowed: &str) -> PrimaryRequest {
    PrimaryRequest {
        demand,
        constraints: constraints(allowed),
        previous: CoreSet::default(),
        worn: CoreSet::default(),
    }
}

fn given(primaries: &[PrimaryRequest]) -> Vec<String> {
    let requests = Requests { primaries: primaries.to_vec(), ..Requests::default() };
    allocate(&machine(), &requests).primaries.iter().map(CoreSet::to_string).collect()
}

#[test]
fn a_count_gets_whole_cores_on_one_node_and_no_strangers_sibling() {
    let primaries = [3, 6, 2].map(|count| request(Demand::Count(count), "0-15"));
    assert_eq!(given(&primaries), ["4-5,12", "0-2,8-10", "6,14"]);
}

#[test]
fn a_count_leaves_worn_cores_only_if_enough_others_are_free() {
    let vm = PrimaryRequest { previous: set("0,8"), ..request(Demand::Count(2), "0-1,8-9") };
    assert_eq!(given(&[PrimaryRequest { worn: set("0,8"), ..vm }]), ["1,9"]);
    assert_eq!(given(&[PrimaryRequest { worn: set("0-1,8"), ..vm }]), ["0,8"]);
}

#[test]
fn memory_binding_comes_before_where_it_last_ran() {
    let mut vm = request(Demand::Count(2), "0-15");
    vm.constraints.recent = set("6");
    assert_eq!(given(&[vm]), ["4,12"]);
    vm.constraints.local = set("0-3,8-11");
    assert_eq!(given(&[vm]), ["0,8"]);
}

#[test]
fn pinned_work_keeps_its_cores_and_the_rest_is_shared() {
    let mut pinned_vcpus = request(Demand::Count(2), "0-1");
    pinned_vcpus.constraints.pinned = set("0-1");
    let rest = request(Demand::Rest, "0-15");
    let primaries = [
        rest,
        request(Demand::Count(2), "0-15"),
        request(Demand::Rest, "4,12"),
        pinned_vcpus,
        rest,
    ];
    assert_eq!(given(&primaries), ["3,5-9,11,13-15", "2,10", "4,12", "0-1", "3,5-9,11,13-15"]);
}

#[test]
fn a_default_dedicated_core_never_comes_out_of_what_a_primary_named_or_was_pinned_to() {
    let dedicated = |primary: PrimaryRequest, topology: &Topology| {
        let requests = Requests {
            primaries: vec![primary],
            harvests: vec![constraints("0-15")],
            ..Requests::default()
        };
        allocate(topology, &requests).dedicated.to_string()
    };
    assert_eq!(dedicated(request(Demand::Rest, "0-15"), &machine()), "7,15");
    assert_eq!(dedicated(request(Demand::Count(16), "0-15"), &machine()), "");
    assert_eq!(dedicated(request(Demand::Rest, "1-7,9-15"), &machine()), "0,8");
    assert_eq!(dedicated(request(Demand::Rest, "0-1"), &Topology::flat(set("0-1"))), "");
}

/// Two nodes of 56 physical cores. Thread n's sibling is n + 112.
fn large_machine() -> Topology {
    let mut topology = Topology::flat(set("0-223"));
    topology.nodes = [(0, set("0-55,112-167")), (1, set("56-111,168-223"))].into();
    for (core, siblings) in &mut topology.siblings {
        *siblings |= CoreSet::of(CoreId((core.0 + 112) % 224));
    }
    topology
}

#[test]
fn hundreds_of_workloads_on_224_cpus_keep_their_cores_when_one_is_replaced() {
    let topology = large_machine();
    let (counted, sharing) = (request(Demand::Count(2), "0-223"), request(Demand::Rest, "0-223"));
    let mut requests = Requests {
        housekeeping: set("0,112"),
        primaries: [vec![counted; 100], vec![sharing; 300]].concat(),
        harvests: vec![constraints("0-223"); 400],
        ..Requests::default()
    };
    let first = allocate(&topology, &requests);
    let (of_counted, of_sharing) = first.primaries.split_at(100);
    let owned: CoreSet = of_counted.iter().copied().collect();
    assert!(of_counted.iter().all(|&it| it.len() == 2 && topology.whole_cores(it) == it));
    assert_eq!((owned.len(), first.dedicated.len()), (200, 2));
    let rest = topology.online - requests.housekeeping - owned - first.dedicated;
    assert_eq!(of_sharing, [rest; 300]);

    for (request, &cores) in requests.primaries.iter_mut().zip(of_counted) {
        request.previous = cores;
    }
    requests.primaries[40].previous = CoreSet::default();
    requests.previous_dedicated = first.dedicated;
    let mut second = allocate(&topology, &requests);
    let newcomer = std::mem::replace(&mut second.primaries[40], first.primaries[40]);
    assert!(newcomer.len() == 2 && !newcomer.intersects(owned - first.primaries[40]));
    assert_eq!(second.primaries[..100], *of_counted);
}

fn any_set() -> impl Strategy<Value = CoreSet> {
    prop_oneof![Just(u16::MAX), 1..=u16::MAX]
        .prop_map(|bits| (0..16).filter(|core| bits & (1 << core) != 0).map(CoreId).collect())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn everyone_is_placed_within_reach_and_a_second_look_changes_nothing(
        demands in prop::collection::vec((prop::option::of(1..7_usize), any_set()), 0..6),
        harvests in prop::collection::vec(any_set(), 0..3),
        harvest_cores in prop::option::of(0..4_usize),
    ) {
        let within = |allowed| Constraints { allowed, ..Constraints::default() };
        let primaries = demands.iter().map(|&(count, allowed)| PrimaryRequest {
            demand: count.map_or(Demand::Rest, Demand::Count),
            constraints: within(allowed),
            previous: CoreSet::default(),
            worn: CoreSet::default(),
        });
        let mut requests = Requests {
            housekeeping: set("0"),
            primaries: primaries.collect(),
            harvests: harvests.into_iter().map(within).collect(),
            harvest_cores,
            ..Requests::default()
        };
        let first = allocate(&machine(), &requests);
        for (index, &(count, allowed)) in demands.iter().enumerate() {
            let cores = first.primaries[index];
            prop_assert!(!cores.is_empty() && allowed.covers(cores));
            prop_assert!(!cores.intersects(first.dedicated | first.free));
            prop_assert!(!cores.intersects(set("0")) || allowed == set("0"));
            // Nobody goes short while a core that would suit them is free.
            prop_assert!(count.is_some_and(|count| cores.len() >= count) || !allowed.intersects(first.free));
            let is_exact = count == Some(cores.len());
            requests.primaries[index].previous = if is_exact { cores } else { CoreSet::default() };
        }

        let owned: usize = first.primaries.iter().map(CoreSet::len).sum();
        let is_exclusive = owned == first.primaries.iter().copied().collect::<CoreSet>().len();
        let are_all_met = demands.iter().zip(&requests.primaries)
            .all(|(preferences, request)| preferences.0.is_none() || !request.previous.is_empty());
        if is_exclusive && are_all_met {
            requests.previous_dedicated = first.dedicated;
            prop_assert_eq!(allocate(&machine(), &requests), first);
        }
    }
}

/// VMs of two vCPUs, whose emulators are not pinned and each keep that many cores busy.
fn machines(count: usize, busy_cores: f64) -> Requests {
    let emulator = EmulatorRequest { allowed: set("0-223"), busy_cores, ..Default::default() };
    Requests {
        housekeeping: set("0,112"),
        primaries: vec![request(Demand::Count(2), "0-223"); count],
        emulators: (0..count).map(|index| (index, emulator)).collect(),
        harvests: vec![constraints("0-223")],
        ..Requests::default()
    }
}

#[test]
fn emulators_pools_grow_with_their_load_and_never_take_a_vcpus_core() {
    let topology = large_machine();
    let outcome = |requests: &Requests| {
        let given = allocate(&topology, requests);
        let of_vcpus: CoreSet = given.primaries[..80].iter().copied().collect();
        let pooled: CoreSet = given.emulators.values().map(|cores| cores.pooled).collect();
        assert_eq!((of_vcpus.len(), given.dedicated.len()), (160, 2));
        assert!(!pooled.intersects(of_vcpus | given.dedicated | given.free | set("0,112")));
        (pooled.len(), given.emulators.values().all(|cores| cores.has_room))
    };
    assert_eq!(outcome(&machines(80, 0.0)), (20, true));
    assert_eq!(outcome(&machines(80, 1.0 / 3.0 - 1e-6)), (40, true));
    assert_eq!(outcome(&machines(80, 1.0)), (60, false));
    let mut with_a_service = machines(80, 1.0);
    with_a_service.primaries.push(request(Demand::Rest, "0-223"));
    assert_eq!(outcome(&with_a_service), (30, false));
}

#[test]
fn a_pool_is_on_its_machines_node_and_stays_where_it_is() {
    let (topology, mut requests) = (large_machine(), machines(50, 0.1));
    let first = allocate(&topology, &requests);
    for (index, emulator) in &mut requests.emulators {
        let (cores, pooled) = (first.primaries[*index], first.emulator_cores(*index));
        assert!(topology.nodes.values().any(|node| node.covers(cores | pooled)));
        (requests.primaries[*index].previous, emulator.previous) = (cores, pooled);
    }
    requests.previous_dedicated = first.dedicated;
    assert_eq!(allocate(&topology, &requests), first);
}

#[test]
fn emulators_leave_vcpus_enough_cores_and_harvest_its_last() {
    let emulator = EmulatorRequest { pinned: set("1"), allowed: set("0-2"), ..Default::default() };
    let requests = Requests {
        primaries: vec![request(Demand::Count(2), "0-1")],
        emulators: [(0, emulator)].into(),
        harvests: vec![constraints("0-2")],
        ..Requests::default()
    };
    let given = allocate(&Topology::flat(set("0-2")), &requests);
    assert_eq!((given.primaries[0], given.free), (set("0-1"), set("2")));
}
