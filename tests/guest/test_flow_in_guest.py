"""manx_flow.ko against software, on the kernel's own algorithms and on devices that misbehave."""

import json

import pytest

from manx_tools.node import MANX, ROOT

PROGRAMS = ROOT / "build/flow"
STAGES = ["copy", "crc", "check-crc", "deflate", "inflate", "zstd", "unzstd", "encrypt", "decrypt"]
FAULTS = "/sys/module/manx_fake_engines/parameters"


@pytest.fixture
def run(with_flow, host, on_host_root):
    host.run("insmod /manx_flow.ko")
    yield lambda command: host.run(f"{on_host_root} {command}")
    # A ring lets go of its files a moment after its process has gone.
    host.run("for try in $(seq 100); do ! rmmod manx_flow 2>/dev/null || break; sleep 0.2; done")
    host.run(f"[ ! -e /dev/manx_flow ]; [ ! -e {FAULTS} ] || rmmod manx_fake_engines")


@pytest.fixture
def rounds(request):
    return 200 if request.config.getoption("--full") else 16


def counts(run, rounds, mode="once"):
    lines = run(f"{PROGRAMS}/differential 1 {rounds} 200000 {mode} backend=kernel inline_bytes=1G")
    return [json.loads(line)["devices"]["kernel"] for line in lines.splitlines()]


def test_chains_give_softwares_results_in_a_parent_and_its_child(run, rounds):
    for found in counts(run, rounds, "fork"):
        assert (list(found["from_bytes"]), found["tier"], found["errors"]) == (
            STAGES,
            "software",
            0,
        )
        assert found["done"] > 5 * rounds


def test_several_stages_take_one_submission(run, host):
    host.run(
        "printf 'crc\\nzstd\\ncopy\\nunzstd\\ncheck-crc\\n' >/tmp/chain.flow; seq 9999 >/tmp/in"
    )
    report = run(
        f"{MANX} flow run /tmp/chain.flow --backend kernel --report </tmp/in 2>&1 >/tmp/out"
    )
    host.run("cmp /tmp/in /tmp/out")
    assert json.loads(report)["devices"]["kernel"]["done"] == 1


def test_devices_are_used_and_the_cpu_redoes_what_they_refuse_or_fail(run, host, rounds):
    host.run("insmod /manx_fake_engines.ko full_every=7 fail_every=11")
    [found] = counts(run, rounds)
    assert "manx-fake-mover" in found["reason"]
    assert "deflate-fake" in found["reason"]
    assert (list(found["from_bytes"]), found["errors"]) == (STAGES, 0)
    by_devices, by_fallback = map(int, run(f"{PROGRAMS}/module {rounds}").split())
    assert min(by_devices, by_fallback) > 0


def test_the_interface_refuses_what_it_should(run, rounds):
    assert run(f"{PROGRAMS}/module {rounds}").split() == ["0", "0"]
