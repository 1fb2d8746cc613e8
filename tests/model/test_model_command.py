"""The model's inputs and outputs."""

import gzip
import json
import resource
import subprocess
import threading
import xml.etree.ElementTree as ElementTree

import pytest
from support import manx
from support.model import IDEAL, SERVICE, simulate, write

from manx_tools.node import MANX

TIMES = [0, 0.0005, 0.01, 0.0105, 0.02, 0.0205, 0.03]
WORK = """
import time
def main(args):
    end = time.thread_time() + 0.002
    while time.thread_time() < end:
        pass
    time.sleep(0.005)
    return {}
"""


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("\n[machine]\ncoers = 4\n" + SERVICE, 3, "unknown key `coers`; did you mean `cores`?"),
        (SERVICE + "[every_service]\npth = 'CPU'", 4, "did you mean `path`?"),
        (SERVICE + "[variant.b]\n\nharvest.lend = 'often'", 5, "`never`, `completion`, `blocking`"),
        (SERVICE + "[sweep]\nmachine.cores = [4, 0]", 4, "must be from 1 to"),
        (SERVICE + "[machine.l2]\nkib = 1\nways = 32", 4, "too small for 32 ways"),
        ("machine.cores = 10\nscheduler.cores_per_queue = 4\n" + SERVICE, 2, "must divide the 10"),
        ("preset = 'hardharvest'\nmachine.cores = 128", 2, "too few for 32 queues"),
        ("preset = 'umanycore/umanycore'\ntiles.mode = 'cat'", 2, "needs a private L2"),
        ("preset = 'mosaic'\n\nrun.sampling = 64", 3, "needs 1024"),
        ("preset = 'umanycore'\nrun.sampling = 1\nmachine.cores = 16384", 2, "too fine"),
        ("scheduler.cores_per_queue = 4\n" + SERVICE + "[variant.b]\nharvest.cores = 5", 5, "31"),
        (SERVICE + "footprint.trace = 'absent'", 3, "No such file"),
        ("harvest.cores = 36\n" + SERVICE, 1, "leaves no core"),
        ("load.rate = nan\n" + SERVICE, 1, "must be from 0"),
        (SERVICE + "path = 'CPU-b'", 3, "`b` is not CPU"),
        (SERVICE + "path = 'CPU-a'", 3, "in a circle"),
        (SERVICE + "path = '999x(999x(CPU))'", 3, "takes over"),
        (SERVICE + "path = 'T13'", 3, "T1 to T12"),
        (SERVICE + "[accelerators]\ntraces = 'gone.flow'", 4, "gone.flow"),
        ("\n[service.a]\npath = 'CPU'", 2, "needs `instructions`"),
        ("preset = 'mosiac'", 1, "none of the presets"),
        ("version = 2", 1, "reads version 1"),
        ("\n\n[machine", 3, "unclosed table"),
    ],
)
def test_a_bad_scenario_is_refused_with_its_line(tmp_path, text, line, cause):
    errors = manx("model", "run", write(tmp_path, text), check=False).stderr
    assert f"scenario.toml, line {line}: " in errors
    assert cause in errors


def test_a_bad_flag_is_blamed():
    done = manx("model", "run", "mosaic", "--set", "machine.ghz=fast", check=False)
    assert "--set machine.ghz: `machine.ghz`: invalid type" in done.stderr


@pytest.mark.parametrize("rate", [1100, 1e6])
def test_an_overloaded_scenario_is_unstable_in_bounded_memory(tmp_path, rate):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    requests = 4_000_000_000 if rate > 2000 else 20_000
    changes = ("--set", f"load.rate={rate}", "--set", f"run.requests={requests}")
    command = [MANX, "model", "run", write(tmp_path, IDEAL), *changes]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=limit) as process:
        assert "scenario is unstable: its backlog" in process.stdout.read()
    assert process.returncode == 0


def test_one_overloaded_service_is_noticed_and_long_waits_are_no_overload(tmp_path):
    scenario = write(tmp_path, IDEAL + "[service.rare]\nshare = 0.02\ninstructions = 3e8")
    apart = {"machine__cores": 2, "scheduler__cores_per_queue": 1, "scheduler__dedicated": True}
    assert simulate(scenario, load__rate=500, run__requests=2000, **apart)[0]["unstable"]
    waiting = {"every_service__path": "WAIT", "every_service__wait_us": 1e6}
    (case,) = simulate(scenario, run__requests=300, **waiting)
    assert (case["unstable"], case["server"]["requests_per_second"] > 800) == (None, True)


@pytest.mark.parametrize(
    "preset", ["accelflow/accelflow", pytest.param("combined/+hardharvest", marks=pytest.mark.full)]
)
def test_results_depend_on_the_seed_and_not_on_the_threads(preset):
    def run(*flags):
        small = ("--set", "run.requests=100", "--set", "run.seeds=3", "--json")
        return manx("model", "run", preset, *small, *flags).stdout

    first = run("--jobs", 1)
    assert first == run("--jobs", 3) != run("--set", "run.seed=9")
    mean = json.loads(first)["cases"][0]["latency_us"]["mean"]
    assert 0 < mean["ci95"] < mean["mean"]


def test_bursts_keep_the_mean_rate_and_lengthen_the_tail(tmp_path):
    sweep = ("--sweep", "load.arrivals=poisson,bursty")
    steady, bursty = simulate(write(tmp_path, IDEAL), *sweep, load__rate=500, run__requests=100_000)
    assert bursty["server"]["requests_per_second"] == pytest.approx(500, rel=0.03)
    assert bursty["latency_us"]["p99"] > 2 * steady["latency_us"]["p99"]


@pytest.mark.parametrize(
    "content",
    [
        "".join(f"{time}\n" for time in TIMES).encode(),
        (
            "\ufefftime;size\r\n;\r\n" + "".join(f"{t};1\r\n" for t in TIMES).replace(".", ",")
        ).encode(),
        "".join(f'"{time}"\t1\n\n' for time in reversed(TIMES)).encode("utf-16"),
        ("at,n\n" + "".join(f"2030-01-01 10:00:0{time:.7f},1\n" for time in TIMES)).encode(),
        ("seconds\n" + "\n".join(map(str, TIMES)).replace(".", ",")).encode(),
    ],
    ids=["plain", "semicolons", "unsorted in UTF-16", "dates", "decimal commas"],
)
def test_recorded_arrivals_are_replayed(tmp_path, content):
    write(tmp_path, content, "times.csv")
    recorded = {"load__arrivals": "recorded", "load__file": "times.csv", "run__requests": 700}
    (case,) = simulate(write(tmp_path, IDEAL), **recorded)
    assert case["breakdown_us"]["queue"] == pytest.approx(3 * 500 / 7)
    assert case["server"]["requests_per_second"] == pytest.approx(200)


def test_a_bad_arrival_is_named(tmp_path):
    write(tmp_path, "time\n1\nsoon\n", "times.csv")
    scenario = write(tmp_path, "load = { arrivals = 'recorded', file = 'times.csv' }\n" + SERVICE)
    assert 'line 3: column 1 has "soon"' in manx("model", "run", scenario, check=False).stderr


def test_a_recording_drives_a_service(tmp_path):
    trace = tmp_path / "sum.trace"
    window = ("--skip", 100_000, "--instructions", 400_000)
    done = manx("model", "record", "-o", trace, *window, "--", "sha256sum", "/dev/zero")
    assert "recorded 400000 instructions" in done.stderr
    assert "predictor" in manx("model", "misses", trace).stdout
    scenario = write(tmp_path, "service.sum.footprint.trace = 'sum.trace'\nrun.requests = 100")
    (case,) = simulate(scenario, every_service__spread=0)
    cycles = case["breakdown_us"]["cpu"] * 3000
    assert cycles * case["server"]["instructions_per_cycle"] == pytest.approx(400_000, rel=0.02)

    trace.write_bytes(trace.read_bytes()[:-200])
    assert "cut short" in manx("model", "misses", trace, check=False).stderr
    assert "not a trace" in manx("model", "misses", scenario, check=False).stderr
    assert (
        "nothing to record" in manx("model", "record", "-o", trace, "/absent", check=False).stderr
    )


def test_a_trace_of_version_1_opens(tmp_path):
    # Two instructions in a loop, the second of which reads.
    words = [4 << 56 | 0x1000, 4 << 56, 1 << 62 | 8 << 56 | 0x9000] * 100
    body = b"manx trace\n\0\1\0\0\0" + b"".join(word.to_bytes(8, "little") for word in words)
    misses = manx("model", "misses", write(tmp_path, gzip.compress(body), "a"), "--json").stdout
    structures = json.loads(misses)["structures"]
    assert [structures[name] for name in ("l1d", "btb")] == [
        {"accesses": 100, "misses": 1},
        {"accesses": 99, "misses": 1},
    ]


@pytest.mark.alone
def test_a_scenario_is_captured_from_a_live_node(node, tmp_path):
    def call():
        while not done.is_set():
            node.result("chain")

    assert "no action ran" in node.cli("model", "capture", "--seconds", 0.1, check=False).stderr
    node.deploy("my work", WORK)
    node.sequence("chain", "my work").expect(200)
    node.result("chain")
    done, caller = threading.Event(), threading.Thread(target=call)
    caller.start()
    try:
        text = node.cli("model", "capture", "--seconds", 1).stdout
    finally:
        done.set()
        caller.join()
    today, *others = simulate(write(tmp_path, text), run__requests=200, run__seeds=1)
    assert (list(today["services"]), len(others)) == (["guest_my_work"], 2)
    assert 1800 < today["breakdown_us"]["cpu"] < 5000
    assert 4500 < today["breakdown_us"]["backend"] < 12_000


def test_the_report_has_its_plots_and_names_stay_text(tmp_path):
    scenario = write(tmp_path, IDEAL + '[variant."<b>&"]\n[variant.two]\nmachine.cores = 2')
    sweep = ("--sweep", "load.rate=300,600,1500")
    table = manx("model", "run", scenario, *sweep, "--html", tmp_path / "report.html").stdout
    assert table.startswith("simulated")
    page = (tmp_path / "report.html").read_text()
    assert ("<b>" in page, "Every figure here is simulated" in page) == (False, True)
    latency, breakdown = (
        ElementTree.fromstring("<svg" + part.partition("</svg>")[0] + "</svg>")
        for part in page.split("<svg")[1:]
    )
    assert len(latency.findall("circle")) == 5
    assert "<b>& load.rate=300" in [text.text for text in breakdown.findall("text")]


def test_the_doctor_names_a_scenario_for_each_modelled_mechanism(tmp_path):
    findings = json.loads(manx("doctor", "--json", "--sysroot", tmp_path).stdout).values()
    assert all((each["tier"] == "model") == bool(each["scenario"]) for each in findings)
    for command in {each["scenario"] for each in findings} - {None}:
        assert command in manx("doctor", "--sysroot", tmp_path).stdout
        assert simulate(command.split()[-1], run__requests=100, run__seeds=1)


def test_a_shown_preset_runs_as_a_file(tmp_path):
    assert "hardharvest" in manx("model", "show").stdout
    scenario = write(tmp_path, manx("model", "show", "accelflow").stdout)
    small = {"run__requests": 100, "run__seeds": 1}
    assert simulate(scenario, **small) == simulate("accelflow", **small)
