"""The model against queueing theory and cachegrind."""

import json
import math
import os
import re
import subprocess
import sys

import pytest
from support import manx
from support.model import IDEAL, flags, simulate

MANY = 1_000_000


@pytest.fixture
def ideal(tmp_path):
    (tmp_path / "ideal.toml").write_text(IDEAL)
    return tmp_path / "ideal.toml"


def erlang_c(servers, offered):
    last = offered**servers / math.factorial(servers) / (1 - offered / servers)
    return last / (sum(offered**count / math.factorial(count) for count in range(servers)) + last)


@pytest.mark.parametrize(("cores", "load"), [(1, 0.5), (4, 0.7), (16, 0.8)])
def test_waits_are_those_of_m_m_c(ideal, cores, load):
    settings = {"machine__cores": cores, "load__rate": 1000 * cores * load, "run__seeds": 2}
    (case,) = simulate(ideal, run__requests=2 * MANY, every_service__spread=1, **settings)
    wait_us = 1000 * erlang_c(cores, cores * load) / (cores * (1 - load))
    assert case["breakdown_us"]["queue"] == pytest.approx(wait_us, rel=0.03)
    assert case["latency_us"]["mean"] == pytest.approx(1000 + wait_us, rel=0.01)
    assert case["server"]["utilisation"] == pytest.approx(load, rel=0.01)
    if cores == 1:
        assert case["latency_us"]["p99"] == pytest.approx(2000 * math.log(100), rel=0.03)


@pytest.mark.parametrize("load", [0.3, 0.8])
def test_waits_are_those_of_m_d_1(ideal, load):
    (case,) = simulate(ideal, run__requests=MANY, load__rate=1000 * load)
    assert case["breakdown_us"]["queue"] == pytest.approx(500 * load / (1 - load), rel=0.03)


def test_an_accelerator_with_one_element_is_m_d_1_too(ideal):
    free = {f"accelerators__cycles__{name}": 0 for name in ("ser", "rpc", "tcp")}
    (case,) = simulate(
        ideal,
        run__requests=MANY // 2,
        load__rate=700,
        service__only__path="T2",
        every_service__message_kib=2,
        accelerators__orchestration="direct",
        accelerators__elements=1,
        accelerators__cycles__encr=6.6e6,
        **free,
    )
    assert case["breakdown_us"]["accelerator_queue"] == pytest.approx(500 * 0.7 / 0.3, rel=0.03)


PROGRAMS = {
    "gzip": ["gzip", "-6", "-c", __file__, os.__file__],
    "python": [sys.executable, "-S", "-c", "sorted(map(str, range(5000)))"],
}


@pytest.mark.parametrize("name", ["gzip", pytest.param("python", marks=pytest.mark.full)])
def test_a_recorded_programs_misses_are_cachegrinds(tmp_path, name):
    env, trace = {"PATH": os.environ["PATH"], "PYTHONHASHSEED": "0"}, tmp_path / "trace"
    manx("model", "record", "-o", trace, "--", *PROGRAMS[name], env=env, errors="replace")
    machine = {
        "l1i__kib": 16,
        "l1d__kib": 32,
        "l1d__ways": 8,
        "l2__kib": 128,
        "l3__kib_per_core": 0,
    }
    changes = flags({"run__sampling": 1} | {f"machine__{key}": it for key, it in machine.items()})
    model = json.loads(manx("model", "misses", trace, "--json", *changes).stdout)

    caches = ["--I1=16384,8,64", "--D1=32768,8,64", "--LL=131072,8,64", "--cache-sim=yes"]
    tool = ["valgrind", "--tool=cachegrind", f"--cachegrind-out-file={tmp_path}/out", *caches]
    log = subprocess.run([*tool, *PROGRAMS[name]], env=env, capture_output=True).stderr.decode()

    def counted(label):
        return int(re.search(rf"== {label}: +([\d,]+)", log)[1].replace(",", ""))

    assert model["instructions"] == pytest.approx(counted("I +refs"), rel=0.01)
    for structure, label in {"l1i": "I1", "l1d": "D1", "l2": "LL"}.items():
        misses = model["structures"][structure]["misses"]
        print(name, structure, misses, counted(f"{label} +misses"))
        assert misses == pytest.approx(counted(f"{label} +misses"), rel=0.05)


def test_sampling_changes_the_running_time_little():
    cases = simulate(
        "mosaic/baseline", "--sweep", "run.sampling=1,16", run__seeds=1, run__requests=400
    )
    whole, sampled = (case["breakdown_us"]["cpu"] for case in cases)
    assert sampled == pytest.approx(whole, rel=0.1)
