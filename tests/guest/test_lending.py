"""Each control of manx_lend, proved by its effect on real KVM vCPUs."""

import itertools
import json
import re

import pytest
from support import eventually
from support.guest_rig import HARVEST, IDLE, PRIMARY, bucket_start_ns

from manx_tools.guest.rig import BRANCH_BARRIER, EXCLUSIVE_SIBLINGS, FLUSH_L1D, KEEP

CORE, SIBLING, HOME = 2, 3, 1


@pytest.fixture
def pair(lender):
    """A Primary and a Harvest machine, both pinned to one core."""
    harvest = lender.spinner(CORE, is_idle_class=True)
    primary = lender.server(CORE, rival=harvest)
    lender.set_harvest(harvest.tid)
    return primary, harvest


@pytest.mark.parametrize("threshold_us", [0, 300])
def test_a_thousand_loans_and_reclaims_lose_no_wake(lender, pair, threshold_us):
    primary, harvest = pair
    lender.set_policy(CORE, threshold_us=threshold_us)
    harvest.wait_for_progress()
    lender.cycles(primary, harvest, 1000)
    counters, stats = primary.counters, lender.stats(CORE)
    assert (counters.wakes, counters.served, counters.overlaps) == (1000, 1000, 0)
    assert stats.loans >= 1000
    assert sum(stats.idle) >= 1000
    assert sum(stats.reclaim) == stats.reclaims >= 900
    assert stats.lent_ns > 0


@pytest.mark.parametrize("is_idle_class", [True, False])
def test_harvest_gets_no_share_of_a_core_that_its_primary_wants(lender, is_idle_class):
    harvest = lender.spinner(CORE, is_idle_class=is_idle_class)
    primary = lender.server(CORE, rival=harvest)
    lender.set_harvest(harvest.tid)
    primary.set_busy()
    # While the core is open, the kernel alone decides, and gives even SCHED_IDLE a share.
    eventually(lambda: harvest.progress_in(0.2), seconds=60)

    lender.set_policy(CORE)
    assert harvest.progress_in(4) == 0
    assert (lender.stats(CORE).occupant, primary.progress_in(0.3) > 0) == (PRIMARY, True)
    primary.set_busy(False)
    harvest.wait_for_progress()
    eventually(
        lambda: (lender.stats(CORE).occupant, lender.stats(CORE).tid) == (HARVEST, harvest.tid)
    )


def test_a_reclaim_needs_no_idle_class(lender):
    harvest = lender.spinner(CORE)
    primary = lender.server(CORE, rival=harvest)
    lender.guest.run(f"chrt -b -p 0 {primary.tid}")
    lender.set_harvest(harvest.tid)
    lender.set_policy(CORE)
    lender.cycles(primary, harvest, 100)
    assert primary.counters.overlaps == 0


def test_a_core_is_lent_only_after_the_threshold_which_changes_while_running(lender, pair):
    lender.set_policy(CORE, threshold_us=400_000)
    assert lender.cycles(*pair, 4) >= 0.4
    long_idles = [n for b, n in enumerate(lender.stats(CORE).idle) if bucket_start_ns(b + 1) > 4e8]
    assert sum(long_idles) >= 3
    lender.set_policy(CORE)
    assert lender.cycles(*pair, 4) < 0.2


def test_a_buffer_core_stays_idle_until_it_is_made_lendable(lender, pair):
    primary, harvest = pair
    lender.set_policy(CORE, mode=KEEP)
    primary.set_busy()
    primary.set_busy(False)
    assert harvest.progress_in(1) == 0
    eventually(lambda: lender.stats(CORE).occupant == IDLE)
    assert lender.stats(CORE).loans == 0
    lender.set_policy(CORE)
    harvest.wait_for_progress()


def test_a_primary_can_close_its_smt_sibling(lender):
    harvest = lender.spinner(SIBLING, is_idle_class=True)
    primary = lender.server(CORE, rival=harvest)
    lender.set_harvest(harvest.tid)
    lender.set_policy(CORE)
    primary.set_busy()
    harvest.wait_for_progress()

    lender.set_policy(CORE, flags=EXCLUSIVE_SIBLINGS)
    for _ in range(3):
        harvest.wait_until_held()
        assert harvest.progress_in(0.5) == 0
        primary.set_busy(False)
        harvest.wait_for_progress()
        primary.set_busy()
    primary.set_busy(False)
    lender.cycles(primary, harvest, 200)


def test_a_displaced_thread_goes_on_at_home_with_its_affinity_intact(lender, pair):
    primary, harvest = pair
    lender.set_policy(CORE)
    primary.set_busy()
    harvest.wait_until_held()
    lender.guest.run(f"taskset -pc {HOME},{CORE} {harvest.tid}")
    harvest.wait_for_progress()
    assert (harvest.thread.cpu, harvest.thread.cpus) == (HOME, "1-2")
    assert lender.stats(CORE).moves >= 1


def test_moving_a_thread_never_shows_or_loses_an_affinity(lender):
    harvest = lender.spinner(HOME, CORE, is_idle_class=True)
    lender.set_harvest(harvest.tid)
    # Each turn sends the thread to the closed core, and then gives it a way out.
    lender.set_policy(CORE, mode=KEEP)
    seen = json.loads(lender.guest.run(f"taskset 1 load repin {harvest.tid}"))
    assert lender.stats(CORE).moves >= 50
    assert seen["strange"] == 0


def test_a_primarys_vhost_worker_reclaims_its_core(lender):
    harvest = lender.spinner(CORE)
    lender.set_harvest(harvest.tid)
    lender.set_policy(CORE)
    read = lender.trace("manx_lend:manx_lend_reclaim", "sched:sched_wakeup")
    lender.guest.run(f"taskset -c {CORE} load vhost-wakes 50")
    reclaimers = set(re.findall(rf"reclaim: core={CORE} tid=(\d+)", trace := read()))
    assert reclaimers & set(re.findall(r"comm=vhost-\d+ pid=(\d+)", trace))


@pytest.mark.parametrize("kind", ["long-calls", "kernel-worker"])
def test_harvest_work_in_the_kernel_is_made_to_reschedule(lender, kind):
    parent = lender.background(f"sleep 1; exec taskset -c {CORE} load {kind}")
    lender.set_harvest(parent)
    lender.set_policy(CORE)
    # The worker was born after the list, and must not be taken for a Primary's.
    eventually(lambda: lender.stats(CORE).lent_ns > 1e9, seconds=60)
    read = lender.trace("manx_lend:manx_lend_resched")
    lender.guest.run(f"taskset -c {CORE} load bursts 20")
    assert f"manx_lend_resched: core={CORE} " in read()


def test_a_held_vcpu_is_preempted_and_loses_time_in_its_guests_eyes(lender):
    harvest = lender.spinner(CORE)
    lender.set_harvest(harvest.tid)
    for _ in range(5):
        lender.set_policy()
        harvest.wait_for_progress()
        before = harvest.counters
        # Nothing else runs here, so the scheduler never preempts it.
        lender.set_policy(CORE, mode=KEEP)
        harvest.wait_until_held()
        assert harvest.progress_in(0.3) == 0
        assert harvest.counters.is_preempted
        lender.set_policy()
        harvest.wait_for_progress()
        assert harvest.counters.steal_ns - before.steal_ns >= 0.3e9


def test_a_vcpu_that_polls_through_its_halts_does_not_keep_its_core_for_good(lender):
    files = [f"/sys/module/kvm/parameters/halt_poll_ns{end}" for end in ("", "_grow_start")]
    before = lender.guest.run(f"cat {' '.join(files)}").split()
    lender.guest.run("\n".join(f"echo 1000000000 >{file}" for file in files))
    try:
        harvest, primary = lender.spinner(CORE), lender.ticker(CORE)
        lender.set_harvest(harvest.tid)
        lender.set_policy(CORE)
        # A stray kernel thread also ends the polling, so the test looks for the rescue's doing.
        read = lender.trace("manx_lend:manx_lend_move")
        for _ in range(5):
            primary.set_busy()
            harvest.wait_until_held()
            primary.set_busy(False)
            harvest.wait_for_progress()
        assert f"core={CORE} tid={harvest.tid} " in read()
    finally:
        lender.guest.run("\n".join(map("echo {} >{}".format, before, files)))


def test_threads_that_outnumber_the_open_cores_all_progress(lender):
    machines = [lender.spinner(HOME, CORE, SIBLING, is_idle_class=True) for _ in range(3)]
    lender.set_harvest(*(vm.tid for vm in machines))
    lender.set_policy(CORE, SIBLING, mode=KEEP)
    for vm in machines * 2:
        vm.wait_for_progress()
    assert lender.stats(CORE).loans == lender.stats(SIBLING).loans == 0


def test_what_a_harvest_thread_starts_is_harvest_from_birth(lender):
    parent = lender.background(
        "until [ -e /tmp/go ]; do sleep 0.1; done\n"
        f"taskset -c {CORE} sh -c 'touch /tmp/ran' & echo $! >/tmp/child; wait"
    )
    lender.set_harvest(parent)
    lender.set_policy(CORE, mode=KEEP)
    lender.guest.run("rm -f /tmp/child /tmp/ran; touch /tmp/go")
    child = eventually(lambda: lender.guest.run("cat /tmp/child 2>/dev/null || true"))
    eventually(lambda: lender.thread(child).state == "I")
    assert lender.guest.attempt("test -e /tmp/ran")[0] == 1
    lender.set_harvest()
    eventually(lambda: lender.guest.attempt("rm /tmp/ran && rm /tmp/go")[0] == 0)


def test_every_handover_flushes_when_asked_and_only_then(lender, pair):
    def barrier_writes(flags):
        lender.set_policy(CORE, flags=flags)
        read = lender.trace("msr:write_msr", "manx_lend:manx_lend_flush")
        lender.cycles(*pair, 20)
        lines = [line for line in read().splitlines() if f"[00{CORE}]" in line]
        # KVM sends barriers of its own. Ours come in the switch, just before our event.
        return [
            re.search(r"tid=(\d+)", line)[1]
            for before, line in itertools.pairwise(lines)
            if "manx_lend_flush" in line and "write_msr: 49, value 1" in before
        ]

    assert barrier_writes(0) == []
    assert (lender.stats(CORE).flushes, lender.stats(CORE).barriers) == (0, 0)
    assert barrier_writes(FLUSH_L1D) == []
    assert lender.stats(CORE).flushes >= 39
    assert lender.stats(CORE).barriers == 0
    entered = barrier_writes(BRANCH_BARRIER)
    assert all(entered.count(str(vm.tid)) >= 19 for vm in pair)


def test_the_l1d_is_flushed_when_it_passes_between_exclusive_siblings(lender):
    harvest = lender.spinner(SIBLING, is_idle_class=True)
    primary = lender.server(CORE, rival=harvest)
    lender.set_harvest(harvest.tid)
    lender.set_policy(CORE, flags=EXCLUSIVE_SIBLINGS | FLUSH_L1D)
    harvest.wait_for_progress()
    for _ in range(5):
        primary.set_busy()
        harvest.wait_until_held()
        primary.set_busy(False)
        harvest.wait_for_progress()
    # Any ordinary task is a Primary's, so one that strays onto the sibling may flush for it there.
    on_core, on_sibling = lender.stats(CORE).flushes, lender.stats(SIBLING).flushes
    assert on_sibling >= 5
    assert on_core + on_sibling >= 2 * 5


def test_tracepoints_name_the_core_and_the_threads(lender, pair):
    primary, harvest = pair
    lender.set_policy(CORE, threshold_us=20_000)
    read = lender.trace("manx_lend:*")
    lender.cycles(*pair, 10)
    trace = read()
    # Each cycle ends in a loan. One has no reclaim or hold if it finds Harvest held already, as
    # when the shell that starts the trace has run on this core.
    assert f"manx_lend_reclaim: core={CORE} tid={primary.tid} " in trace
    held = set(re.findall(r"manx_lend_hold: core=(\d+) tid=(\d+)", trace))
    assert held == {(str(CORE), str(harvest.tid))}
    waits = re.findall(rf"manx_lend_loan: core={CORE} tid={harvest.tid} waited_ns=(\d+)", trace)
    assert len(waits) >= 5
    assert min(map(int, waits)) >= 20_000_000
