"""Each simulated mechanism does what it is for."""

import json

import pytest
from pytest import approx  # noqa: PT013
from support import manx
from support.model import IDEAL, simulate, variants

HARDWARE = {"scheduler__hardware": True, "scheduler__hardware_queue": True}
DIRECT = {"accelerators__orchestration": "direct"}


@pytest.fixture
def ideal(tmp_path):
    def run(*arguments, more="", **changes):
        (tmp_path / "ideal.toml").write_text(IDEAL + more)
        return simulate(tmp_path / "ideal.toml", *arguments, **{"load__rate": 1, **changes})

    return run


def column(cases, group, name):
    return [case[group][name] for case in cases]


def test_calls_add_up_and_a_forks_branches_overlap(ideal):
    callee = "[service.leaf]\nshare = 0\ninstructions = 2e5\npath = 'CPU-WAIT'\n"
    sweep = ("--sweep", "service.only.path=CPU-leaf-leaf-leaf,CPU-3x(leaf)")
    cases = ideal(*sweep, more=callee, machine__cores=4, network__cores_per_node=4)
    assert column(cases, "latency_us", "p50") == approx([1900, 1300], rel=0.002)
    assert column(cases, "breakdown_us", "backend") == approx([300, 100])


def test_a_full_hardware_queue_overflows_and_then_refuses(ideal):
    settings = {"scheduler__chunk_entries": 2, "load__rate": 800, **HARDWARE}
    roomy, tight = ideal("--sweep", "scheduler.overflow_entries=1000,1", **settings)
    assert roomy["server"]["overflows_per_request"] > 0.4
    assert (roomy["server"]["refused"], roomy["unstable"]) == (0, None)
    assert (tight["server"]["refused"] > 0.05, "refuse" in tight["unstable"]) == (True, True)


def test_more_chunks_give_a_queue_more_entries(ideal):
    settings = {"scheduler__chunk_entries": 1, "load__rate": 800, **HARDWARE}
    cases = ideal("--sweep", "scheduler.chunks=1,64", **settings)
    assert column(cases, "server", "overflows_per_request") == approx([0.8, 0], abs=0.02)


def test_a_software_scheduler_is_a_bottleneck_that_one_in_hardware_is_not(ideal):
    load = {"machine__cores": 1024, "load__rate": 600_000, "scheduler__dispatch_cycles": 2000}
    software, hardware = ideal("--sweep", "scheduler.hardware=false,true", **load)
    assert ("keeps growing" in software["unstable"], hardware["unstable"]) == (True, None)


def test_stealing_evens_out_queues(ideal):
    load = {"machine__cores": 8, "load__rate": 5000, "scheduler__cores_per_queue": 1}
    cases = ideal("--sweep", "scheduler.steal_us=0,20", scheduler__placement="random", **load)
    alone, shared = column(cases, "breakdown_us", "queue")
    assert (alone, shared < alone / 5) == (approx(500 * 0.625 / 0.375, rel=0.1), True)


def test_a_thief_does_not_poll_while_every_core_is_busy(ideal):
    queues = {"machine__cores": 2, "scheduler__cores_per_queue": 1, "scheduler__steal_us": 1}
    (case,) = ideal(service__only__instructions=1e12, run__requests=100, **queues)
    assert case["unstable"]


def test_a_pool_serves_shared_misses_and_leaf_spine_has_the_least_contention():
    sweep = ("--sweep", "network.topology=fat-tree,mesh,leaf-spine")
    small = {"run__seeds": 1, "run__requests": 300, "machine__cores": 512}
    cases = simulate("umanycore/scale-out", *sweep, **small)
    tree, mesh, spines = column(cases, "breakdown_us", "network")
    assert spines < min(tree, mesh) / 1.5
    (villages,) = simulate("umanycore/+villages", **small)
    assert villages["breakdown_us"]["cpu"] < cases[0]["breakdown_us"]["cpu"] / 1.5
    assert 0.5 < villages["hit_rates"]["pool"] < 1


def test_a_reclaim_costs_the_hypervisor_and_the_flush_unless_a_region_hides_that(ideal):
    whole, regions = ideal("--sweep", "harvest.regions=false,true", harvest__lend="blocking")
    assert [whole["breakdown_us"]["reclaim"], regions["breakdown_us"]["reclaim"]] == approx(
        [300 + 3 + 400, 300 + 3], rel=0.01
    )


def test_blocked_time_is_lent_only_when_asked(ideal):
    quick = {"harvest__flush": "none", "scheduler__hardware_switch": True, **HARDWARE}
    service = {"service__only__path": "CPU-WAIT", "every_service__wait_us": 3000}
    sweep = ("--sweep", "harvest.lend=completion,blocking")
    cases = ideal(*sweep, machine__cores=8, load__rate=500, run__requests=4000, **service, **quick)
    # Half a core computes. Of the 1.5 that are blocked, other requests use some.
    completion, blocking = column(cases, "server", "batch_cores")
    assert (6 < completion < 6.8, blocking) == (True, approx(7.5, rel=0.02))


def test_the_batch_job_and_the_services_share_the_memorys_bandwidth():
    sweep = ("--sweep", "memory.gb_per_second=25.6,2")
    wide, narrow = simulate("hardharvest/hardharvest", *sweep, run__seeds=1, run__requests=200)
    assert narrow["server"]["batch_gips"] < wide["server"]["batch_gips"] * 0.7
    assert narrow["breakdown_us"]["network"] > 5 * wide["breakdown_us"]["network"]


def test_a_region_keeps_the_owners_lines_and_belady_bounds_every_policy():
    flushed, lru, rrip, steered = variants(
        "hardharvest",
        *("+switch", "+flush", "rrip", "hardharvest"),
        harvest__buffer_cores=0,
        run__belady=True,
    )
    assert flushed["hit_rates"]["l2"] < lru["hit_rates"]["l2"] < steered["hit_rates"]["l2"]
    for case in (flushed, lru, rrip, steered):
        assert case["hit_rates"]["l2"] < case["hit_rates"]["l2_belady"] < 1


def test_tiles_keep_a_function_warm_beside_one_that_sweeps_the_caches(tmp_path):
    (tmp_path / "pair.toml").write_text("""
        preset = "mosaic"
        machine.cores = 1
        load.rate = 20
        every_service = { instances = 1, footprint.rare_kib = 0 }
        service.small.instructions = 1e5
        service.sweeper = { instructions = 4e6, footprint = { data_kib = 200000, skew = 1 } }
    """)
    plain, cat, tiled = variants(tmp_path / "pair.toml", "baseline", "cat", "mosaic")
    means = [case["services"]["small"]["p50"] for case in (plain, cat, tiled)]
    assert means[2] < means[1] < means[0] / 1.5
    assert list(tiled["tiles"]["small"]) == ["l2", "l3", "l2_tlb", "btb", "predictor"]
    assert tiled["server"]["watts"] < plain["server"]["watts"] * 0.8


def test_chunks_that_change_hands_cost_their_write_back():
    sweep = ("--sweep", "tiles.write_back_cycles=0,100")
    cases = simulate("mosaic/mosaic", *sweep, run__seeds=1, run__requests=500, tiles__states=1)
    free, costly = column(cases, "breakdown_us", "switch")
    assert costly > free + 1


def test_each_stage_takes_its_time_on_a_core_over_its_speedup(ideal):
    sweep = ("--sweep", "accelerators.orchestration=none,direct,manager")
    none, direct, manager = ideal(*sweep, service__only__path="T2", every_service__message_kib=2)
    assert none["breakdown_us"]["tax"] == approx(91 + 22 + 59 + 104)
    expected = 91 / 3.8 + 22 / 20.5 + 59 / 6.6 + 104 / 3.5
    assert direct["breakdown_us"]["accelerator"] == approx(expected, rel=0.005)
    hops = manager["breakdown_us"]["orchestration"] - direct["breakdown_us"]["orchestration"]
    assert hops == approx(3 * 1.5, rel=0.01)


def test_every_trace_runs_and_each_step_away_from_the_cpu_saves_its_time(ideal):
    path = "T1-CPU-T4-T5-CPU-T4-T5-T6-T7-CPU-T8-T7-T9-T10-T11-T12-CPU-T2-T3"
    sweep = ("--sweep", "accelerators.orchestration=cpu,pairs,direct")
    cases = ideal(*sweep, service__only__path=path, run__requests=200)
    cpu, pairs, direct = column(cases, "breakdown_us", "orchestration")
    assert direct < pairs < cpu
    assert column(cases, "breakdown_us", "backend") == approx([700] * 3)


def test_a_file_of_libmanxflows_traces_is_modelled(ideal, tmp_path):
    file = tmp_path / "own.flow"
    file.write_text(
        "trace T2\n encrypt\n send\ntrace pack\n if compressed\n else\n  serialize json\n end"
    )
    own = {"accelerators__traces": str(file), "every_service__message_kib": 2}
    [replaced] = ideal(service__only__path="T2", **own)
    plain, packed = ideal(
        "--sweep", "every_service.compressed=0,1", service__only__path="pack", **own
    )
    assert column([replaced, plain, packed], "breakdown_us", "tax") == approx([59 + 104, 91, 0])


def test_full_accelerators_overflow_and_then_fall_back_to_a_core(ideal):
    load = {"machine__cores": 16, "load__rate": 30_000, "service__only__path": "T2", **DIRECT}
    small = {"accelerators__elements": 1, "accelerators__queue_entries": 1}
    roomy, tight = ideal("--sweep", "accelerators.overflow_entries=1000,0", **load, **small)
    assert roomy["server"]["accelerator_overflows_per_request"] > 0.1
    assert (roomy["server"]["fallbacks_per_request"], tight["breakdown_us"]["tax"] > 0) == (0, True)


@pytest.mark.parametrize("remedy", ["deadlines=false,true", "tenant_limit=0,1"])
def test_deadlines_and_tenant_limits_protect_a_small_tenant(ideal, remedy):
    flood = "[service.flood]\ninstructions = 1\npath = 'T2'\nshare = 30\n"
    load = {"machine__cores": 16, "load__rate": 32_000, "accelerators__elements": 1, **DIRECT}
    own = {"service__only__path": "T2", "service__only__deadline_us": 100}
    cases = ideal("--sweep", f"accelerators.{remedy}", more=flood, **load, **own)
    before, after = (case["services"]["only"]["mean"] for case in cases)
    assert after < before / 2


def test_all_four_designs_run_in_one_server():
    plain, whole = variants("combined", "conventional", "+hardharvest")
    assert whole["latency_us"]["mean"] < plain["latency_us"]["mean"] / 1.5
    assert whole["server"]["batch_gips"] > 4 * plain["server"]["batch_gips"]
    assert (len(whole["tiles"]), whole["breakdown_us"]["tax"]) == (8, 0)


def test_capacity_is_where_the_tail_reaches_its_limit(ideal):
    (case,) = ideal("--capacity", run__requests=400_000, every_service__spread=0.1)
    (there,) = ideal(load__rate=case["capacity"], run__requests=200_000, every_service__spread=0.1)
    assert 4500 < there["latency_us"]["p99"] < 5100


def test_capacity_is_found_where_an_accelerator_is_the_limit(ideal):
    service = {"service__only__path": "T2", "every_service__message_kib": 2}
    (case,) = ideal("--capacity", machine__cores=64, **service, **DIRECT)
    assert 0.8 < case["capacity"] / (8 / (104e-6 / 3.5)) < 1


@pytest.mark.parametrize("size", ["short", pytest.param("whole", marks=pytest.mark.full)])
def test_reproduce_lists_each_system_and_its_rows_come_from_simulation(size):
    def rows(*flags):
        return json.loads(manx("model", "reproduce", "--json", *flags, timeout=600).stdout)

    if size == "whole":
        listed = rows()
        assert {row["system"] for row in listed} == {
            "umanycore",
            "hardharvest",
            "mosaic",
            "accelflow",
            "ecofaas",
            "smartoclock",
        }
        assert all(row["paper"] > 1 and row["model"] > 0 for row in listed)
        return
    short = ("--only", "accelflow", "--set", "run.requests=600")
    usual, slower = rows(*short)[0], rows(*short, "--set", "accelerators.speedup.tcp=0.5")[0]
    assert (usual["system"], usual["paper"]) == ("accelflow", approx(10.75, abs=0.01))
    assert usual["model"] > 1.5 * slower["model"]
