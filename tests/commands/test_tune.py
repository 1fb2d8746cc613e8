"""`manx tune`, and its optimiser."""

import json
import statistics
import sys

import pytest
from support import ECHO, annotation, eventually

from manx_tools.bench import tuning

WAITS = "import time\ndef main(args):\n    time.sleep(0.1)\n    return args\n"
# Needs this memory only for a moment.
GREEDY = "def main(args):\n    return {'size': len(b'x' * (args['mib'] << 20))}\n"
TRIAL = {"inputs": [{}], "parallel": 1, "rounds": 1}


@pytest.fixture
def tune(node, tmp_path):
    def tune(name, *flags, inputs='{"mib": 1}'):
        (tmp_path / "inputs.json").write_text(inputs, newline="")
        given = ("--input", tmp_path / "inputs.json", "--python", sys.executable)
        return node.cli("tune", name, *given, *flags, check=False)

    return tune


def settings(node, name):
    action = node.get(f"actions/{name}").json
    caps = (annotation(action, key) for key in ("max-cores", "max-handlers"))
    return action["version"], action["limits"]["memory"], *caps


@pytest.mark.parametrize("seeds", [1, pytest.param(10, marks=pytest.mark.full)])
def test_it_nears_the_best_in_30_noisy_samples_and_beats_random_search(seeds):
    outcomes = [tuning.compare(seed) for seed in range(seeds)]
    tuned, random = ([getattr(it, way)[0] for it in outcomes] for way in ("tuned", "random"))
    assert statistics.mean(tuned) <= 1.05 < statistics.mean(random)
    assert max(it.tuned[1] for it in outcomes) <= 1 + tuning.NOISE


def test_an_outlier_is_left_out_and_old_samples_are_forgotten():
    workflow = tuning.Workflow(0, stages=1)
    samples = [workflow.measure([index]) for index in range(0, 48, 2)]
    samples[3].update(busy=[2 * samples[3]["busy"][0]], latency_ms=2 * samples[3]["latency_ms"])
    assert 3 in workflow.advice(samples)["outliers"]
    workflow.busy *= 0.1
    samples += [workflow.measure([index]) for index in range(0, 48, 4)]
    best = workflow.advice(samples, window=12)["best"]
    assert best["sample"] >= 24
    assert best["cost"] < 0.2 * workflow.least_cost


@pytest.mark.alone
def test_it_finds_settings_and_changes_them_only_when_told(node, tune, tmp_path):
    node.deploy("waits", WAITS, limits={"memory": 1024})
    node.deploy("quick", ECHO)
    node.sequence("chain", "waits", "quick").expect(200)
    before = settings(node, "waits")
    # Four calls at once take 100 ms on four handlers, and 200 ms on two.
    flags = ("--slo-ms", 170, "--rounds", 1)
    done = tune("chain", *flags, "--samples", 3, "--html", tmp_path / "report.html")
    assert "really invokes chain, up to 32 times" in done.stderr
    assert "Nothing was changed" in done.stdout
    assert (tmp_path / "report.html").read_text().count("<svg") == 2
    assert node.metric("manx_invocations_total", action="chain") == 32
    assert settings(node, "waits") == before
    eventually(lambda: not node.metric("manx_handlers"))

    report = json.loads(tune("chain", *flags, "--samples", 12, "--apply", "--json").stdout)
    assert report["best"]["cost"] < 0.5 * report["before"]["cost"]
    assert settings(node, "waits") == ("0.0.2", 128, 1, 4)
    assert node.result("chain", {"a": 1}) == {"a": 1}


def test_an_unreachable_target_is_reported_with_the_best_found(node, tune):
    node.deploy("greedy", GREEDY, limits={"memory": 512})
    inputs = '\ufeff[{"mib": 1}]\r\n\r\n{"mib": 150}\r\n'
    flags = ("--slo-ms", 0.01, "--samples", 3, "--parallel", 1, "--rounds", 2, "--apply", "--json")
    done = tune("greedy", *flags, inputs=inputs)
    report = json.loads(done.stdout)
    assert (done.returncode, report["meets_target"], report["applied"]) == (1, False, False)
    assert "keeps within 0.01 ms" in done.stderr
    assert report["best"]["latency_ms"] > 1
    assert min(it["stages"]["/guest/greedy"]["memory_mib"] for it in report["samples"]) > 150
    assert settings(node, "greedy")[0] == "0.0.1"


@pytest.mark.parametrize(
    ("name", "inputs", "words"),
    [
        ("absent", "{}", "cannot find absent"),
        ("needy", '{"mib": 1}\n{oops}', "line 2"),
        ("needy", "[{}, 3]", "input 2 is not a JSON object"),
        ("needy", "", "it has none"),
        ("needy", "{}", "needy fails as it stands"),
    ],
)
def test_bad_input_is_refused(node, tune, name, inputs, words):
    node.deploy("needy", GREEDY)
    done = tune(name, "--slo-ms", 100, inputs=inputs)
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr


def test_nothing_is_invoked_without_the_optimiser(node, tmp_path):
    node.deploy("untouched", ECHO)
    (tmp_path / "input").write_text("{}")
    flags = ("--slo-ms", 9, "--input", tmp_path / "input", "--python", "/usr/bin/python3")
    assert "make extras" in node.cli("tune", "untouched", *flags, check=False).stderr
    assert node.metric("manx_invocations_total", action="untouched") == 0


def test_a_trial_is_held_to_its_memory_and_to_the_limits(node):
    node.deploy("tried", GREEDY, limits={"memory": 1024})

    def trial(memory_mib=128, key=None, **fields):
        body = {**TRIAL, "allotments": {"/guest/tried": {"memory_mib": memory_mib}}, **fields}
        return node.request("POST", "/manx/v1/trials/tried", body, key)

    starved = trial(inputs=[{"mib": 400}]).expect(200).json
    assert "memory" in starved["error"]
    assert starved["stages"]["/guest/tried"]["has_failed"]
    assert node.result("tried", {"mib": 400}) == {"size": 400 << 20}
    for fields in ({"memory_mib": 1}, {"parallel": 257}, {"rounds": 0}, {"inputs": []}):
        trial(**fields).expect(400)
    trial(inputs=[[]]).expect(400)
    trial(key=node.new_namespace("stranger")).expect(404)
