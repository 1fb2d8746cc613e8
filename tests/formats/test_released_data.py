"""What release 0.1.0 stored opens whole. tests/data/README.md says where each format is tested."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest
from support import STORED, TestNode, error_of, eventually, manx, needs_root
from support.boost import speed_select
from support.cluster import Cluster, encoded
from support.power import AS_FOUND, ON, limits

from manx_tools.clocks import CPUS, LOWEST_KHZ, with_clocks, write_tree

KEEP_OLD_RECORDS = "records.max_age_hours = 4000000"
THIS_BOOT = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
STORED_BOOT = b"00000000-0000-0000-0000-000000000000"


def stored(name):
    return json.loads((STORED / name).read_text())


def load(dump, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(file)) as database:
        database.executescript((STORED / dump).read_text())


def counts(node, keys):
    """Each namespace's action `count` adds to a key of the same name in its own Redis database."""
    found = {}
    for namespace, node.key in keys.items():
        found[namespace] = node.result("count", {"by": 1})["count"]
    return found


@pytest.fixture
def restored(tmp_path):
    manx("backup", "--restore", STORED / "backup-1/node.zip", "--data-dir", tmp_path / "data")
    return tmp_path / "data"


def test_a_backup_has_its_keys_records_workflow_and_redis(restored):
    expected = stored("backup-1/expected.json")
    with TestNode(restored.parent, KEEP_OLD_RECORDS) as node:
        assert node.key == expected["keys"]["guest"]
        assert node.get("activations?name=count&docs=true").json == expected["records"]
        # Its definition has every combinator of the builder.
        assert node.result("tour", {"n": 0}) == expected["tour"]
        assert counts(node, expected["keys"]) == {"guest": 11, "team": 21}


@pytest.mark.parametrize("is_same_boot", [True, False])
def test_start_marks_say_which_accepted_call_may_still_run(restored, is_same_boot):
    (restored / "activations.db").unlink()
    load("start-marks-1/activations.sql", restored / "activations.db")
    marks = (STORED / "start-marks-1/started").read_bytes()
    (restored / "started").write_bytes(
        marks.replace(STORED_BOOT, THIS_BOOT) if is_same_boot else marks
    )
    with TestNode(restored.parent, KEEP_OLD_RECORDS) as node:
        eventually(lambda: len(node.get("activations").json) == 2)
        records = node.get("activations?docs=true").json
    started, waiting = sorted(records, key=lambda record: record["activationId"])
    assert error_of(started)[0] == "whisk internal error"
    assert waiting["response"]["result"] == (
        {"seconds": 0} if is_same_boot else started["response"]["result"]
    )


def test_a_cluster_starts_on_its_etcd_its_code_and_its_redis(tmp_path):
    entries = list(stored("cluster-1/etcd.json").items())
    with Cluster(tmp_path, names="") as cluster:
        # The repeated write stands for the member's leased key, so each key gets its old revision.
        for key, value in [entries[0], *entries]:
            cluster.etcd.call("kv/put", key=encoded(key), value=encoded(value))
        for database, contents in stored("cluster-1/redis.json").items():
            with cluster.redis.client(database) as client:
                for key, value in contents.items():
                    if isinstance(value, dict):
                        client.hset(key, mapping=value)
                    else:
                        client.set(key, value)
        load("cluster-1/cluster.sql", tmp_path / "a/data/cluster.db")
        cluster.add("a")
        # This one has only etcd and the other node to learn from.
        newcomer = cluster.add("b")
        cluster.await_ready()
        assert counts(newcomer, stored("cluster-1/keys.json")) == {"guest": 11, "team": 21}
        with cluster.redis.client(15) as client:
            assert sorted(client.keys()) == [b"manx:databases", b"manx:fence:fd2ec41a"]
            assert len(client.hget("manx:fence:fd2ec41a", "members").split()) == 2


def test_a_power_history_is_loaded_whole(tmp_path):
    root = write_tree(with_clocks(tmp_path / "sysroot"), {"proc/cpuinfo": "model name\t: Example"})
    shutil.copytree(STORED / "power-1", tmp_path / "data")
    with TestNode(tmp_path, ON, flags=("--sysroot", root)) as node:
        node.cli("power", "export", tmp_path / "exported.json")
        exported = (tmp_path / "exported.json").read_text()
        assert rounded(exported) == rounded((STORED / "power-1/power-history.json").read_text())


def rounded(text):
    return json.loads(text, parse_float=lambda digits: f"{float(digits):.12g}")


def test_journals_of_frequencies_and_priorities_are_restored(tmp_path, monkeypatch):
    lowered = {
        f"cpufreq/policy{cpu}/scaling_{limit}_freq": LOWEST_KHZ + 1
        for cpu in (0, 1)
        for limit in ("min", "max")
    }
    write_tree(tmp_path / CPUS, lowered)
    classes = speed_select(tmp_path / "bin", monkeypatch)
    for name in ("power-journal.json", "priority-journal.json"):
        text = (STORED / "journal1" / name).read_text().replace("/SYSROOT", str(tmp_path))
        (tmp_path / name).write_text(text.replace("BOOT", THIS_BOOT.decode()))
    manx("restore", "--state-dir", tmp_path)
    assert (limits(tmp_path), classes(), list(tmp_path.glob("*.json"))) == (AS_FOUND, [3], [])


@needs_root
def test_the_guards_journal_is_restored(tmp_path):
    def fixture(name):
        text = (STORED / "guard-1" / name).read_text().replace("/SYSROOT", str(tmp_path))
        return text.replace("BOOT", THIS_BOOT.decode())

    def score_of(process):
        return Path(f"/proc/{process.pid}/oom_score_adj")

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        score_of(job).write_text("1000")
        left = {"job/cgroup.procs": job.pid, "job/cgroup.freeze": 1, "cgroup.subtree_control": "io"}
        write_tree(tmp_path, left)
        (tmp_path / "manx-harvest-unit-7").mkdir()
        os.setxattr(tmp_path / "job", "trusted.manx.brakes", fixture("brakes.json").encode())
        (tmp_path / "guard-journal.json").write_text(fixture("guard-journal.json"))
        manx("restore", "--state-dir", tmp_path)
        assert score_of(job).read_text() == "500\n"
    assert (tmp_path / "job/cgroup.freeze").read_text().strip() == "0"
    assert (tmp_path / "cgroup.subtree_control").read_text().strip() == "-io"
    assert not [*tmp_path.glob("manx-*"), *tmp_path.glob("*.json")]


def test_the_journal_of_unlisted_work_is_restored(tmp_path):
    cores = os.sched_getaffinity(0)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unlisted:
        os.sched_setaffinity(unlisted.pid, {0})
        (tmp_path / "proc" / str(unlisted.pid)).mkdir(parents=True)
        text = (STORED / "unlisted-1/unlisted-journal.json").read_text()
        text = text.replace("/SYSROOT", str(tmp_path)).replace("BOOT", THIS_BOOT.decode())
        (tmp_path / "unlisted-journal.json").write_text(text)
        manx("restore", "--state-dir", tmp_path)
        assert os.sched_getaffinity(unlisted.pid) >= cores


def test_a_trace_file_runs_and_reads_its_old_output():
    def run(name, text):
        file = STORED / "traces-1/orders.flow"
        return manx("flow", "run", file, "--name", name, input=text).stdout

    for packed in ((STORED / "traces-1/packed.txt").read_text(), run("pack", '{"total":120}')):
        assert json.loads(run("unpack", packed)) == {"total": 120, "discount": True}


def test_a_recording_for_the_model_has_every_access():
    def accesses(structures):
        return {name: counted["accesses"] for name, counted in structures.items()}

    report = json.loads(manx("model", "misses", STORED / "traces-1/sum.trace", "--json").stdout)
    assert accesses(report["structures"]) == accesses(stored("traces-1/misses.json"))
