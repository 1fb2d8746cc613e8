"""`manx replay`: reading traces, simulating the pool policies, and driving a node."""

import csv
import json
import random
import signal
import subprocess
import sys

import pytest
from support import eventually, manx
from support.machines import shared

from manx_tools.node import MANX, ROOT

MINUTES = range(1, 61)
CALLS = {"f": [0, 5, 16, 26], "g": [3, 4, 50]}
INVOCATIONS = [
    ["HashOwner", "HashApp", "HashFunction", "Trigger", *MINUTES],
    *(["o", "a", f, "http", *(2 * (it - 1 in at) for it in MINUTES)] for f, at in CALLS.items()),
]
MEMORY = [["HashFunction", "AverageAllocatedMb"], ["f", 10.5], ["g", 100]]
DURATIONS = [["HashFunction", "Average"], ["f", 1500], ["g", 0]]
# f is loaded in minutes 0 to 36, and is cold in 0 and 16. g is loaded in 3 to 14 and 50 to 59.
KEPT_ALIVE = {"cold_starts": 4, "memory_mib_seconds": 60 * (37 * 10.5 + 22 * 100)}


def text_of(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def folder_of(path, write=text_of, **changed):
    files = {"invocations": INVOCATIONS, "memory": MEMORY, "durations": DURATIONS, **changed}
    path.mkdir(exist_ok=True)
    for name, rows in files.items():
        if rows:
            (path / f"{name}.csv").write_text(write(rows), newline="")
    return path


def simulate(path, *flags):
    return json.loads(manx("replay", path, "--simulate", "--json", *flags, timeout=900).stdout)


def ratios(outcomes, policy):
    return [outcomes[policy][key] / outcomes["keep-alive"][key] for key in KEPT_ALIVE]


def test_the_forecast_beats_keep_alive_on_the_azure_trace(tmp_path):
    outcomes = simulate(shared("azure-functions-2019"), "--html", tmp_path / "report.html")
    cold_starts, memory = ratios(outcomes, "forecast")
    assert cold_starts <= 0.35
    assert memory <= 0.85
    assert cold_starts < ratios(outcomes, "histogram")[0] < 0.5
    page = (tmp_path / "report.html").read_text()
    assert (page.count("<svg"), "simulated" in page) == (2, True)


@pytest.mark.full
def test_so_it_does_with_the_neural_predictor():
    outcomes = simulate(shared("azure-functions-2019"), "--network", "--python", sys.executable)
    cold_starts, memory = ratios(outcomes, "forecast")
    assert cold_starts <= 0.35
    assert memory <= 0.85


def test_keep_alive_is_counted_as_by_hand(tmp_path):
    assert simulate(folder_of(tmp_path))["keep-alive"] == KEPT_ALIVE


def test_no_policy_sees_the_future(tmp_path):
    """A call in the last minute is cold just if that minute costs less without it."""

    def outcomes(counts):
        rows = [["HashFunction", *range(len(counts))], ["g", *counts]]
        return simulate(folder_of(tmp_path, invocations=rows))

    chance = random.Random(1)
    for case in range(8):
        past = [1, *(int(chance.random() < 0.15) for _ in range(50 + case))]
        silent, called = outcomes([*past, 0]), outcomes([*past, 1])
        for policy in silent:
            cold, memory = (called[policy][key] - silent[policy][key] for key in KEPT_ALIVE)
            assert (cold, memory) in [(0, 0), (1, 60 * 100)]


def test_calls_at_random_cannot_be_foreseen(tmp_path):
    chance = random.Random(2)
    rows = [[name, *(int(chance.random() < 0.03) for _ in range(600))] for name in range(40)]
    folder = folder_of(tmp_path, invocations=[["HashFunction", *range(600)], *rows], memory=None)
    cold_starts, memory = ratios(simulate(folder), "forecast")
    assert cold_starts > 0.95
    assert memory < 0.9


def test_the_network_learns_a_rhythm_from_its_first_windows():
    def window(number):
        called = {"id": 0, "calls": 1, "peak": 1, "trigger": "http", "upstream": []}
        return json.dumps(
            {"number": number, "next_seconds": 0, "sightings": [called] * (number % 2)}
        )

    command = [sys.executable, ROOT / "faas/dispatch/src/warming/network.py"]
    said = subprocess.check_output(command, input="\n".join(map(window, range(1, 35))), text=True)
    *_, after_a_call, after_none = (json.loads(line)["outlooks"] for line in said.splitlines())
    assert after_a_call[0][1]["chance"]["mean"] < 0.1 < 0.9 < after_none[0][1]["chance"]["mean"]
    assert after_none[0][1]["chance"]["spread"] > 0


@pytest.mark.full
def test_the_network_finds_what_only_an_upstream_function_shows(tmp_path):
    chance, rows = random.Random(3), []
    for app in range(4):
        first = [int(chance.random() < 0.1) for _ in range(190)]
        rows += [[app, "first", *first], [app, "second", 0, *first[:-1]]]
    trace = [["HashApp", "HashFunction", *range(190)], *rows]
    folder = folder_of(tmp_path, invocations=trace, memory=None)
    light, neural = (
        simulate(folder, *flags)["forecast"]
        for flags in ([], ["--network", "--python", sys.executable])
    )
    assert neural["cold_starts"] < 0.85 * light["cold_starts"]
    assert neural["memory_mib_seconds"] < 1.05 * light["memory_mib_seconds"]


def test_a_configuration_sets_the_keep_alive_and_the_budget(tmp_path):
    folder, config = folder_of(tmp_path / "trace"), tmp_path / "manx.toml"
    config.write_text("functions.keep_alive_seconds = 3600")
    assert simulate(folder, "--config", config)["keep-alive"]["cold_starts"] == 2
    config.write_text("functions = {keep_alive_seconds = 3600, memory_budget_mib = 50}")
    assert simulate(folder, "--config", config)["keep-alive"]["cold_starts"] == 1 + len(CALLS["g"])


@pytest.mark.parametrize(
    "write",
    [
        lambda rows: "\ufeff" + text_of(rows).replace("\n", "\r\n\r\n"),
        lambda rows: "sep=;\n" + text_of(rows, ";").replace(".", ",") + ";;;\n",
        lambda rows: "A title\n\n" + text_of(rows, "\t").lower(),
        lambda rows: text_of([f"{it:.2E}" if it != str(it) else it for it in row] for row in rows),
        lambda rows: text_of(
            [f"{it:,.2f}" if it != str(it) else it for it in row] for row in rows
        ).replace("1,500.00", '"1,500.00"'),
        lambda rows: text_of(rows).replace(",f,", ",#f,").replace("\nf,", "\n#f,"),
        lambda rows: text_of(row[::-1] for row in [rows[0], *rows[:0:-1]]),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, write):
    assert simulate(folder_of(tmp_path / "saved", write)) == simulate(folder_of(tmp_path / "clean"))


def test_a_first_minute_in_scientific_notation_is_kept(tmp_path):
    (tmp_path / "day.csv").write_text('1E+00,2,HashFunction\n"1,200",0,f\n')
    assert simulate(tmp_path / "day.csv")["keep-alive"]["memory_mib_seconds"] == 2 * 60 * 128


def test_no_file_of_a_folder_is_passed_over(tmp_path):
    later = {"memory": MEMORY[:2], "memory.d02": [MEMORY[0], ["f", 99], MEMORY[2]]}
    later["memory.d01"] = later.pop("memory")
    assert simulate(folder_of(tmp_path, memory=None, **later))["keep-alive"] == KEPT_ALIVE
    done = manx("replay", folder_of(tmp_path, invocations2=INVOCATIONS), "--simulate", check=False)
    assert "several files of invocations" in done.stderr


def test_the_published_days_are_joined_and_an_applications_memory_is_shared(tmp_path):
    headings, *rows = INVOCATIONS
    days = {
        f"invocations_per_function_md.anon.d0{day}": [
            headings[:34],
            *(row[:4] + row[first : first + 30] for row in rows),
        ]
        for day, first in ((1, 4), (2, 34))
    }
    days["app_memory_percentiles.anon.d01"] = [["HashApp", "AverageAllocatedMb"], ["a", 200]]
    outcome = simulate(folder_of(tmp_path, invocations=None, memory=None, **days))["keep-alive"]
    assert outcome == {"cold_starts": 4, "memory_mib_seconds": 60 * (37 + 22) * 100}


@pytest.mark.parametrize(
    "text",
    [
        "0\n30.5\n\n900\n",
        "time\n1700000900\n1700000000\n1700000030.5\n",
        "TIMESTAMP,Tokens\n2023-11-16 23:50:00.25,1\n2023-11-16 23:50:30,1\n2023-11-17 00:05:01,1",
        "app,func,end_timestamp,duration\na,f,2,2\na,f,31,0.5\na,f,1000,100\n",
    ],
)
def test_lists_of_times_and_the_trace_of_2021_are_read(tmp_path, text):
    (tmp_path / "times.txt").write_text(text)
    expected = {"cold_starts": 2, "memory_mib_seconds": 60 * 12 * 128}
    assert simulate(tmp_path / "times.txt")["keep-alive"] == expected
    assert simulate(tmp_path)["keep-alive"] == expected


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("invocations", "HashApp,1,2\na,1,1", "line 1: the column HashFunction is missing"),
        ("invocations", "\nHashFunction,1,3\nf,1,1", "line 2: the column 2 is missing"),
        ("invocations", "HashFunction,1,2\n\nf,1,-1", 'line 3: column 3 has "-1" for a count'),
        ("invocations", "HashFunction,1,2\nf,1", 'line 2: column 3 has "" for a count'),
        ("invocations", "HashFunction,1,2nd\nf,1,1", 'line 1: column 3 has "2nd" for a minute'),
        ("invocations", "HashFunction,1\nf,0", "it has no invocations"),
        ("memory", "HashFunction,Mb\nf,1", "line 1: the column AverageAllocatedMb is missing"),
        ("memory", "HashFunction,AverageAllocatedMb\nf,nan", 'line 2: column 2 has "nan" for'),
        ("times", "app,func,end_timestamp\na,f,1", "line 1: the column duration is missing"),
        ("times", "1\n2\nsoon\n", 'line 3: column 1 has "soon" for a time'),
        ("times", "1,5\n2,5\n", "a bare list has one time a line"),
        ("times", "0\n1700000000000\n", "are its times in seconds?"),
        ("invocations", "HashFunction,1\nf,1\n#REF!,1", '3: column 1 has "#REF!" for a name; th'),
        ("invocations", "HashFunction,1,2\nf,1,234,5", "line 2: it has more cells than there are"),
        ("invocations", "HashFunction,1\nf,1\nTotal,1", "line 3: a row of totals"),
        ("invocations", "HashFunction,1\nf,1.000", "could be 1 or 1000"),
        ("memory", 'HashFunction,AverageAllocatedMb\nf,"1,234"', "could be 1.234 or 1234"),
        ("times", "1\n#DIV/0!\n2\n", 'line 2: column 1 has "#DIV/0!" for a time'),
        ("times", "time,func\n1,f\n#NV,f", "that is a spreadsheet's error value"),
        ("times", "time\n1\n########\n", "widen the column"),
        ("times", "time\n45443.5\n45443.75\n", "`time (seconds)` or `time (days)`"),
        ("times", "time\n1.71716E+12\n1.71717E+12\n", "has lost its last digits"),
        ("times", "638527536000000000\n99000000000\n", "put its unit in the heading"),
        ("times", "time;func\n1.234;f\n987;f\n", "could be 1.234 or 1234"),
        ("times", "01/02/2024 10:00\n02/02/2024 10:00\n", "whether the day or the month is first"),
        ("times", "13/02/2024 10:00\n02/14/2024 10:00\n", "line 2: column 1 has"),
        ("times", "time\n17:04.0\n17:05.5\n", "or minutes and seconds"),
        ("times", "23:59:59\n00:00:01\n", "seem to pass midnight"),
        ("times", "2024-03-31 01:59:00 CET\n2024-03-31 03:00:00 CEST\n", "zones as offsets"),
        ("times", "2024-05-31 12:00:00\n45443.5\n", "write them alike"),
        ("times", 'time,note\n1,"open\n2,b\n', "line 2: a quote is not closed"),
        ("times", "PK\x03\x04\0\0", "save it as CSV"),
    ],
)
def test_bad_input_is_named_with_its_row(tmp_path, name, text, words):
    file = folder_of(tmp_path) / f"{name}.csv"
    file.write_text(text)
    done = manx("replay", file if name == "times" else tmp_path, "--simulate", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"{name}.csv" in done.stderr
    assert words in done.stderr


def test_the_neural_predictor_says_what_it_lacks(tmp_path):
    flags = ("--simulate", "--network", "--python", "/usr/bin/python3")
    assert "make extras" in manx("replay", folder_of(tmp_path), *flags, check=False).stderr


def test_a_trace_drives_stand_ins_which_then_go(node, tmp_path):
    flags = ("--speed", 1200, "--memory-scale", 0.1, "--html", tmp_path / "report.html", "--json")
    totals = json.loads(node.cli("replay", folder_of(tmp_path / "trace"), *flags).stdout)
    assert (totals["calls"], totals["succeeded"]) == (14, 14)
    assert 2 <= totals["cold_starts"] < 14
    assert (tmp_path / "report.html").read_text().count("<svg") == 2
    assert node.get("packages").json == []


def test_calls_are_made_on_time_however_slow_the_earlier_ones_are(node, tmp_path):
    starts = tmp_path / "starts"
    starts.touch()
    starts.chmod(0o666)
    # No call ends until all have begun.
    code = f"""
        import os, time
        def main(args):
            print(time.time(), file=open({str(starts)!r}, "a"), flush=True)
            while len(open({str(starts)!r}).readlines()) < 5:
                time.sleep(0.02)
            return {{}}
    """
    node.deploy("slow", code)
    with (tmp_path / "times.csv").open("w") as file:
        csv.writer(file).writerows([[at] for at in (0, 5, 10, 15, 20)])
    done = node.cli("replay", tmp_path / "times.csv", "--action", "slow", "--speed", 10, "--json")
    totals = json.loads(done.stdout)
    assert totals["succeeded"] == 5
    assert 1950 < totals["max_ms"] < 15_000


def test_failures_are_counted_and_an_interrupted_replay_cleans_up(node, tmp_path):
    (tmp_path / "times").write_text("0\n0\n")
    node.deploy("broken", "def main(args):\n    return {'error': 'no luck'}")
    assert "2 failed" in node.cli("replay", tmp_path / "times", "--action", "broken").stdout
    missing = node.cli("replay", tmp_path / "times", "--action", "absent", check=False)
    assert "cannot find absent" in missing.stderr
    (tmp_path / "times").write_text("0\n1000\n")
    command = [MANX, "replay", tmp_path / "times", "--data-dir", node.data_dir]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as replay:
        eventually(lambda: any("replay-" in it["name"] for it in node.get("packages").json))
        replay.send_signal(signal.SIGTERM)
        assert replay.wait(20) == 1
    assert node.get("packages").json == []
