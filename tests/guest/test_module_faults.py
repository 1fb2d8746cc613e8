"""Whatever happens to manx_lend, the kernel stays sound. The fixtures check its log."""

import errno
import json
import signal

import pytest
from support import eventually

from manx_tools.guest.rig import EXCLUSIVE_SIBLINGS, FLUSH_L1D, KEEP

CORE, SIBLING, HOME = 2, 3, 1
FORKING = "while :; do /bin/true; done"


@pytest.fixture
def held(lender):
    """A Harvest machine that has only one core, which its Primary is using."""
    # Emulation makes a signal handler far slower than the default allows for.
    lender.guest.run("echo 100000 >/sys/module/manx_lend/parameters/signal_grace_us")
    harvest = lender.spinner(CORE)
    lender.set_harvest(harvest.tid)
    lender.set_policy(CORE)
    lender.server(CORE).set_busy()
    harvest.wait_until_held()
    return harvest


def test_only_root_opens_the_device_and_only_one_controls_it(lender):
    run, attempt = lender.guest.run, lender.guest.attempt
    assert run("stat -c '%a %u' /dev/manx_lend") == "600 0"
    assert "busy" in attempt("exec 5<>/dev/manx_lend")[1]
    run("chmod 666 /dev/manx_lend")
    refusal = attempt("/bin/setpriv --reuid 65534 sh -c 'exec 5</dev/manx_lend'")[1]
    assert "manx_lend: Operation not permitted" in refusal
    assert attempt("rmmod manx_lend")[0] != 0


def test_dead_reused_and_kernel_thread_ids_are_passed_over(lender):
    def start_with_id(condition):
        # Ids wrap to 300, so a low limit soon brings one round again.
        script = f"""
            echo 380 >/proc/sys/kernel/pid_max
            while :; do
                taskset -c {CORE} sh -c 'while :; do :; done' >/dev/null 2>&1 &
                [ $! {condition} ] && break; kill -9 $!; wait $! 2>/dev/null || true
            done
            echo 32768 >/proc/sys/kernel/pid_max; echo $!"""
        return int(lender.guest.run(script))

    tid = start_with_id("-gt 300")
    start_ticks = lender.thread(tid).start_ticks
    lender.set_harvest(tid)
    lender.set_policy(CORE, mode=KEEP)
    eventually(lambda: lender.thread(tid).state == "I")
    lender.guest.run(f"kill -9 {tid}; while [ -e /proc/{tid} ]; do sleep 0.1; done")
    assert lender.ask("harvest", 1, tid, start_ticks) == 0

    start_with_id(f"= {tid}")
    try:
        assert lender.ask("harvest", 2, tid, start_ticks, 2, lender.thread(2).start_ticks) == 0
        eventually(lambda: lender.stats(CORE).tid == tid)
        assert lender.thread(tid).state == "R"
    finally:
        lender.guest.run(f"kill -9 {tid}")
    assert lender.ask("harvest", 1, 0, 0) == -errno.EINVAL


def test_a_held_vcpu_takes_signals_and_is_held_again(lender, held):
    for count in (1, 2, 3):
        held.signal(signal.SIGUSR1)
        eventually(lambda count=count: held.counters.signals == count, seconds=60)
        held.wait_until_held()
    assert held.progress_in(0.5) == 0
    assert lender.stats(CORE).graces >= 3


def test_a_held_machine_can_be_paused_stopped_and_killed(lender, held):
    held.signal(signal.SIGUSR1, pause=True)
    eventually(lambda: held.counters.is_paused, seconds=60)
    held.signal(signal.SIGSTOP)
    eventually(lambda: held.thread.state == "T", seconds=60)
    held.signal(signal.SIGCONT)
    held.signal(signal.SIGKILL)
    eventually(held.has_ended)


def test_closing_releases_held_threads_into_the_idle_class(lender, held):
    lender.guest.run(f"chrt -i -p 0 {held.tid}")
    assert lender.ask("close") == 0
    lender.guest.run("rmmod manx_lend")
    assert (held.thread.state, held.thread.policy) == ("R", 5)
    eventually(lambda: held.progress_in(0.2), seconds=60)


def test_a_thread_that_blocks_before_its_checkpoint_does_not_delay_unloading(lender):
    stopped = lender.spinner(CORE)
    stopped.signal(signal.SIGSTOP)
    halted = lender.server(CORE)
    lender.set_harvest(halted.tid, stopped.tid)
    lender.set_policy(CORE, mode=KEEP)
    # Freezing and thawing a stopped thread wakes it in the kernel, where it stops again.
    lender.guest.run(
        "mkdir -p /tmp/tree; mount -t cgroup2 none /tmp/tree; cd /tmp/tree; mkdir cold\n"
        f"echo {stopped.pid} >cold/cgroup.procs; echo 1 >cold/cgroup.freeze; sleep 0.3\n"
        f"echo 0 >cold/cgroup.freeze; sleep 0.3; echo {stopped.pid} >cgroup.procs; rmdir cold\n"
        "cd /; umount /tmp/tree"
    )
    assert lender.ask("close") == 0
    lender.guest.run("timeout 60 rmmod manx_lend")
    stopped.signal(signal.SIGCONT)
    stopped.wait_for_progress()
    halted.set_busy()


def test_cores_go_and_come_under_held_and_running_threads(lender):
    harvest = [lender.spinner(CORE, is_idle_class=True), lender.spinner(HOME, CORE, SIBLING)]
    primary = lender.server(CORE)
    lender.set_harvest(*(vm.tid for vm in harvest))
    for cpu in (CORE, SIBLING, HOME) * 3:
        lender.set_policy(CORE, SIBLING, flags=EXCLUSIVE_SIBLINGS, threshold_us=500)
        lender.guest.run(f"taskset -pc {CORE} {primary.tid}; taskset -pc {CORE} {harvest[0].tid}")
        primary.set_busy()
        harvest[0].wait_until_held()
        lender.guest.run(f"echo 0 >/sys/devices/system/cpu/cpu{cpu}/online")
        primary.set_busy(False)
        for vm in harvest:
            lender.cycles(primary, vm, 3)
        lender.guest.run(f"echo 1 >/sys/devices/system/cpu/cpu{cpu}/online")


@pytest.mark.parametrize("turns", [5, pytest.param(50, marks=pytest.mark.full)])
def test_loads_and_unloads_under_load(rig, turns):
    spinners = [rig.spinner(CORE, is_idle_class=True), rig.spinner(HOME, CORE, SIBLING)]
    primary = rig.server(CORE, rival=spinners[0])
    tids = [*(vm.tid for vm in spinners), rig.background(FORKING)]
    words = [word for tid in tids for word in (tid, rig.thread(tid).start_ticks)]
    for turn in range(turns):
        rig.guest.run("insmod /manx_lend.ko")
        assert (rig.ask("open"), rig.ask("harvest", len(tids), *words)) == (0, len(tids))
        rig.set_policy(CORE, SIBLING, flags=turn % 4, threshold_us=turn * 10)
        rig.cycles(primary, spinners[0], 2)
        # The session ends with a thread held, by a busy Primary or on a buffer core.
        if turn % 10 == 0:
            primary.set_busy()
        else:
            rig.set_policy(CORE, SIBLING, mode=KEEP)
        spinners[0].wait_until_held()
        assert rig.ask("close") == 0
        rig.guest.run("rmmod manx_lend")
        if turn % 10 == 0:
            primary.set_busy(False)
    assert primary.counters.served == primary.counters.wakes == 2 * turns + (turns + 9) // 10
    for vm in spinners:
        vm.wait_for_progress()


@pytest.mark.parametrize(
    ("seed", "count"), [(1, 1500), pytest.param(2, 20000, marks=pytest.mark.full)]
)
def test_a_seeded_fuzz_gets_the_right_errors_and_harms_nothing(rig, seed, count):
    spinners = [rig.spinner(CORE, is_idle_class=True), rig.spinner(HOME, CORE, SIBLING)]
    primary = rig.server(CORE, rival=spinners[0])
    victims = " ".join(map(str, [*(vm.tid for vm in spinners), rig.background(FORKING)]))
    answers = json.loads(rig.guest.run(f"insmod /manx_lend.ko; fuzz lend {seed} {count} {victims}"))
    assert min(answers.values()) > count / 10

    assert rig.ask("open") == 0
    rig.set_harvest(spinners[0].tid)
    rig.set_policy(CORE, flags=FLUSH_L1D)
    rig.cycles(primary, spinners[0], 20)
    assert primary.counters.overlaps == 0
