"""Data folders and backups of every released format open whole. Files under data/ never change."""

import contextlib
import json
import sqlite3

import pytest
from support import (
    STORED,
    TestNode,
    annotation,
    error_of,
    eventually,
    manx,
    pairs,
    texts,
    zip_bytes,
)

from manx_tools.node import OWN

FORMATS = sorted(STORED.glob("format*"))
KEEP_OLD_RECORDS = "[records]\nmax_age_hours = 4000000"


def load(dumps, folder):
    """A format's folder has only the databases that it changed."""
    newest = {dump.stem: dump for each in FORMATS if each <= dumps for dump in each.iterdir()}
    folder.mkdir()
    for name, dump in newest.items():
        with contextlib.closing(sqlite3.connect(folder / f"{name}.db")) as database:
            database.executescript(dump.read_text())


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def released(request, tmp_path):
    """A node's folder, with data of each released format."""
    load(request.param, tmp_path / "data")
    return tmp_path


def test_a_released_format_opens_whole(released):
    with TestNode(released, KEEP_OLD_RECORDS) as node:
        assert node.key == "guest-id:sample"
        assert node.request("GET", "/api/v1/namespaces", key="team-id:sample").json == ["team"]
        greet = node.get("actions/greet").json
        assert (greet["parameters"], greet["limits"]["timeout"]) == (pairs(name="Ada"), 900)
        assert annotation(greet, "note") == "kept"

        unfinished, zipped, greeted, chain = node.get("activations?docs=true").json
        assert error_of(unfinished)[0] == "whisk internal error"
        assert chain["logs"] == [greeted["activationId"], zipped["activationId"]]
        assert (texts(greeted), greeted["cause"]) == (["stdout: hi"], chain["activationId"])
        assert node.result("chain") == chain["response"]["result"] == {"hello": "Ada"}


def test_packages_triggers_and_rules_open_whole(released):
    with TestNode(released) as node:
        schedule = json.loads(node.cli("trigger", "schedule", "yearly").stdout)
        assert schedule["status"]["nextFiring"].endswith("-01-01T08:00:00Z")
        fired = node.record(node.request("POST", f"{OWN}/triggers/yearly").json["activationId"])
        invoked = node.record(json.loads(fired["logs"][0])["activationId"])
        assert invoked["response"]["result"] == {"a": 1, "b": 2, "c": 3}


def test_compressed_code_opens_whole(released):
    with TestNode(released) as node:
        assert node.result("packed") == {"packed": True}
        assert node.get("actions/packed").json["exec"]["code"].endswith("# a comment\n" * 100)


@pytest.mark.parametrize(("name", "version"), [("entities", 2), ("activations", 1)])
def test_a_format_from_before_the_first_release_is_refused(tmp_path, name, version):
    load(FORMATS[0], tmp_path / "data")
    with contextlib.closing(sqlite3.connect(tmp_path / "data" / f"{name}.db")) as database:
        database.execute(f"PRAGMA user_version = {version}")
    refused = manx("serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path / "data", check=False)
    assert refused.returncode != 0
    assert f"{name}.db has format {version}, from before the first release" in refused.stderr


def test_a_backup_of_format_1_is_restored(tmp_path):
    load(FORMATS[0], tmp_path / "old")
    files = {file.name: file.read_bytes() for file in (tmp_path / "old").iterdir()}
    manifest = {"version": 1, "release": "0.1.0", "created_epoch_ms": 1, "files": list(files)}
    (tmp_path / "a.zip").write_bytes(zip_bytes(files | {"manx-backup.json": json.dumps(manifest)}))
    manx("backup", "--restore", tmp_path / "a.zip", "--data-dir", tmp_path / "data")
    with TestNode(tmp_path) as node:
        assert node.result("alias/echo") == {"a": 1, "b": 2}


def test_a_stored_workflow_resumes(released):
    with TestNode(released, KEEP_OLD_RECORDS) as node:
        node.key = "team-id:sample"
        [record] = eventually(lambda: node.get("activations?name=flow&docs=true").json)
        first = node.record(record["logs"][0])["response"]["result"]
        assert (first["drawn"] < 1, record["response"]["result"]) == (True, first | {"woke": True})
