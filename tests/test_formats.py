"""Data folders of every released format open whole. The dumps under data/ never change."""

import contextlib
import sqlite3
from pathlib import Path

import pytest
from support import TestNode, annotation, error_of, pairs, texts

FORMATS = sorted((Path(__file__).parent / "data").glob("format*"))
KEEP_OLD_RECORDS = "[records]\nmax_age_hours = 4000000"


@pytest.mark.parametrize("dumps", FORMATS, ids=lambda folder: folder.name)
def test_a_released_format_opens_whole(tmp_path, dumps):
    (tmp_path / "data").mkdir()
    for dump in dumps.iterdir():
        with contextlib.closing(sqlite3.connect(tmp_path / "data" / f"{dump.stem}.db")) as database:
            database.executescript(dump.read_text())
    with TestNode(tmp_path, KEEP_OLD_RECORDS) as node:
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
