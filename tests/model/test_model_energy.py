"""The pacing code that a node runs, in the model."""

import json

import pytest
from support import manx
from support.machines import shared
from support.model import flags

TRACE = "HashOwner,HashApp,HashFunction,Trigger,1,2,3\no,a,f,http,5,0,90\no,a,g,timer,40,41,0\n"
SHORT = ("--set", "load.percent=[]", "--set", "run.warm_up_seconds=1", "--set", "machine.cores=2")


def energy(*arguments):
    outcomes = json.loads(manx("model", "energy", "--json", *arguments, timeout=600).stdout)
    return {(each["load"], each["policy"]): each for each in outcomes}


def check(outcomes, load):
    shipped, full = outcomes[load, "shipped"], outcomes[load, "full-speed"]
    assert shipped["requests"] == full["requests"] > 1000
    assert shipped["joules"] <= 0.6 * full["joules"]
    assert shipped["joules"] < outcomes[load, "schedutil"]["joules"] < full["joules"]
    assert shipped["worst_met_percent"] >= 99
    assert shipped["changes_per_second"] < outcomes[load, "schedutil"]["changes_per_second"]


def test_it_saves_40_percent_at_every_load_and_meets_the_targets():
    outcomes = energy("--set", "run.seconds=120")
    for percent in (25, 50, 70):
        check(outcomes, f"{percent}% load")
        assert outcomes[f"{percent}% load", "full-speed"]["busy_percent"] == pytest.approx(
            percent, rel=0.06
        )


@pytest.mark.full
def test_it_does_so_on_the_azure_trace():
    check(
        energy("--trace", shared("azure-functions-2019"), "--set", "load.percent=[]"), "Azure trace"
    )


def test_tighter_targets_cost_energy_and_are_met_as_often_as_at_full_speed():
    usual = flags({"load__percent": "[40]", "run__seconds": 100})
    loose, tight = (energy(*usual, "--set", f"load.target_factor={factor}") for factor in (5, 2))
    shipped, full = tight["40% load", "shipped"], tight["40% load", "full-speed"]
    assert loose["40% load", "shipped"]["joules"] < shipped["joules"] < full["joules"]
    assert shipped["met_percent"] > full["met_percent"] - 1


def test_its_rows_join_the_reproduction(tmp_path):
    (tmp_path / "invocations.csv").write_text(TRACE)
    options = ("--only", "ecofaas", "--trace", tmp_path, "--set", "energy.run.seconds=20", "--json")
    rows = json.loads(manx("model", "reproduce", *options).stdout)
    assert {row["system"] for row in rows} == {"ecofaas"}
    gains = [row["model"] for row in rows if "shipped over full-speed" in row["metric"]]
    assert len(gains) == 4
    assert min(gains) > 1.3


def test_a_trace_reads_the_same_however_it_was_saved(tmp_path):
    def outcome(data):
        (tmp_path / "trace.csv").write_bytes(data)
        return energy("--trace", tmp_path / "trace.csv", *SHORT)

    saved = [
        ("\ufeff" + TRACE.replace("\n", "\r\n\r\n")).encode(),
        ("sep=;\n" + TRACE.replace(",", ";") + ";;;;;;\n").encode(),
        TRACE.replace(",", "\t").encode("utf-16"),
        TRACE.replace("90", ' "90"').replace(' "', '"').replace(",5,", ", 5.0 ,").encode(),
    ]
    assert [outcome(data) for data in saved] == [outcome(TRACE.encode())] * len(saved)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("trace.csv", TRACE.replace("41", "many"), 'line 3: column 6 has "many" for a count'),
        ("trace.csv", "a,b\n1,2\n", "line 1: the headings must be"),
        ("trace.csv", "", "it has no invocations"),
        ("my.toml", "[machine]\ncore = 4", "line 2: unknown key `core`; did you mean `cores`?"),
        ("my.toml", "\nmachine.mhz = [2000, 1000]", "line 2: `machine.mhz` must be 1 to 10 rising"),
        ("my.toml", 'workflow.Mine = [["nothing"]]', "line 1: `workflow.Mine` names `nothing`"),
    ],
)
def test_bad_input_is_refused_with_its_place(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    options = ("--trace",) * name.endswith("csv")
    assert words in manx("model", "energy", *options, tmp_path / name, check=False).stderr
