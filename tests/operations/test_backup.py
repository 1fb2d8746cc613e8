"""`manx backup`."""

import json
import threading
import zipfile

import pytest
from support import ECHO, TestNode, manx, zip_bytes

COUNT = """
import os, redis
def main(args):
    return [redis.from_url(os.environ["REDIS_URL"]).incr("count")]
"""


@pytest.fixture(scope="module")
def archive(node, tmp_path_factory):
    """Taken while the node is being written to."""

    def churn():
        while not done.is_set():
            node.deploy("churn", ECHO)
            node.result("churn")

    path, done = tmp_path_factory.mktemp("backup") / "node.zip", threading.Event()
    node.write("packages/kit").expect(200)
    node.deploy("kit/count", COUNT)
    node.team = node.new_namespace("team")
    node.counted = node.invoke("kit/count").json
    node.record(node.counted["activationId"])
    writer = threading.Thread(target=churn)
    writer.start()
    try:
        node.cli("backup", path)
    finally:
        done.set()
        writer.join()
    return path


def restore(archive, folder, *flags, check=True):
    return manx("backup", "--restore", archive, "--data-dir", folder, *flags, check=check)


def test_a_restored_node_has_the_keys_entities_records_and_function_data(node, archive, tmp_path):
    assert archive.stat().st_mode & 0o777 == 0o600
    restore(archive, tmp_path / "data")
    with TestNode(tmp_path) as restored:
        assert restored.key == node.key
        assert restored.request("GET", "/api/v1/namespaces", key=node.team).json == ["team"]
        assert restored.record(node.counted["activationId"]) == node.counted
        assert restored.result("kit/count") == [2]


def test_a_restore_never_destroys_what_is_there(archive, start_node):
    other = start_node()
    other.deploy("own", ECHO)
    assert "in use" in restore(archive, other.data_dir, "--force", check=False).stderr
    other.stop()
    assert "--force" in restore(archive, other.data_dir, check=False).stderr
    restore(archive, other.data_dir, "--force")
    other.start()
    assert (other.get("actions/own").status, other.get("packages/kit").status) == (404, 200)

    (aside,) = other.data_dir.glob("before-restore-*")
    aside.rename(other.data_dir.parent.parent / "data")
    with TestNode(other.data_dir.parent.parent) as earlier:
        assert earlier.result("own") == {}


def test_records_can_be_left_out(node, archive, tmp_path):
    node.cli("backup", tmp_path / "small.zip", "--no-records")
    restore(tmp_path / "small.zip", tmp_path / "data")
    with TestNode(tmp_path) as restored:
        assert (restored.get("activations").json, restored.get("packages/kit").status) == ([], 200)


def test_a_bad_archive_is_refused_and_changes_nothing(archive, tmp_path):
    def altered(**changes):
        return zip_bytes(files | {"manx-backup.json": json.dumps(manifest | changes)})

    with zipfile.ZipFile(archive) as opened:
        files = {name: opened.read(name) for name in opened.namelist()}
    manifest, whole = json.loads(files["manx-backup.json"]), archive.read_bytes()
    restore(archive, tmp_path / "data")
    before = sorted(file.name for file in (tmp_path / "data").iterdir())
    for content, cause in [
        (whole[:-30], "not a whole backup"),
        (whole[:600] + bytes(50) + whole[650:], "not a whole backup"),
        (zip_bytes({"other": ""}), "no manx-backup.json"),
        (altered(version=2), "newer release"),
        (altered(files=["entities.db", "../outside"]), "no part of a node"),
        (zip_bytes(files | {"entities.db": "text" * 100}), "not a database"),
    ]:
        (tmp_path / "bad.zip").write_bytes(content)
        done = restore(tmp_path / "bad.zip", tmp_path / "data", "--force", check=False)
        assert cause in done.stderr
        assert sorted(file.name for file in (tmp_path / "data").iterdir()) == before


def test_a_backup_replaces_a_file_only_by_force(node, tmp_path):
    (tmp_path / "only.zip").write_text("precious")
    assert "--restore" in node.cli("backup", tmp_path / "only.zip", check=False).stderr
    assert (tmp_path / "only.zip").read_text() == "precious"
    node.cli("backup", tmp_path / "only.zip", "--force")
    assert zipfile.is_zipfile(tmp_path / "only.zip")


def test_a_folder_that_is_no_node_is_not_backed_up(tmp_path):
    done = manx("backup", tmp_path / "a.zip", "--data-dir", tmp_path, check=False)
    assert ("not a server's data folder" in done.stderr, list(tmp_path.iterdir())) == (True, [])
