"""The npm client, the manx command, and the examples."""

import base64
import io
import json
import os
import subprocess

import pytest
from PIL import Image
from support import ECHO, SUPPORT, at_once, manx, zip_bytes

from manx_tools import examples, tour
from manx_tools.node import MANX, ROOT


def test_the_npm_client_drives_the_server(start_node, tmp_path):
    node = start_node()
    (tmp_path / "echo.zip").write_bytes(zip_bytes({"__main__.py": ECHO}))
    command = ["node", SUPPORT / "clients/drive.js", node.url, node.key, tmp_path / "echo.zip"]
    env = {"PATH": os.environ["PATH"], "NODE_PATH": str(ROOT / "build/npm/node_modules")}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


@pytest.fixture
def hello(tmp_path):
    (tmp_path / "hello.py").write_text(
        "def main(args):\n    print('hi \\x1b[2J')\n    return args\n"
    )
    return tmp_path / "hello.py"


def test_action_commands(node, hello, tmp_path):
    created = node.cli("action", "create", "hello", hello, "-p", "a", "1", "-t", 900)
    assert created.stdout == "ok: created action hello\n"
    assert "already exists" in node.cli("action", "create", "hello", hello, check=False).stderr
    node.cli("action", "update", "hello", "-a", "note", "kept")
    shown = json.loads(node.cli("action", "get", "/guest/hello", "--json").stdout)
    assert (shown["version"], shown["limits"]["timeout"]) == ("0.0.2", 900)
    assert node.cli("action", "get", "hello", "--code").stdout == hello.read_text()

    (tmp_path / "params.json").write_bytes(b'\xef\xbb\xbf{"b": 0, "c": [1]}\r\n')
    flags = ["-P", tmp_path / "params.json"]
    flags += ["-p", "b", "-2", "-p", "d", "two words", "-p", "e", "007"]
    result = json.loads(node.cli("action", "invoke", "hello", "-r", *flags).stdout)
    assert result == {"a": 1, "b": -2, "c": [1], "d": "two words", "e": "007"}

    node.cli("action", "create", "twice", "--sequence", "hello,hello")
    heading, record = node.cli("action", "invoke", "twice", "-b").stdout.split("\n", 1)
    assert heading == f"ok: invoked twice with id {json.loads(record)['activationId']}"
    listed = node.cli("action", "list").stdout.split()
    assert listed[:4] == ["actions", "/guest/twice", "0.0.1", "sequence"]
    accepted = json.loads(node.cli("action", "invoke", "twice", "--json").stdout)
    assert node.record(accepted["activationId"])["name"] == "twice"
    node.cli("action", "delete", "twice")
    assert "does not exist" in node.cli("action", "invoke", "twice", check=False).stderr


def test_a_folder_or_a_zip_becomes_an_action(node, tmp_path):
    files = {"__main__.py": "from lib.helper import main", "lib/helper.py": ECHO}
    (tmp_path / "project/lib").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "project" / name).write_text(text)
    (tmp_path / "project.zip").write_bytes(zip_bytes(files))
    for code in ("project", "project.zip"):
        node.cli("action", "create", code, tmp_path / code)
        assert node.result(code, {"a": 1}) == {"a": 1}


def test_a_failed_invocation_prints_its_result_and_fails(node):
    node.deploy("fails", "def main(args): return {'error': 'no'}")
    done = node.cli("action", "invoke", "fails", "--result", check=False)
    assert (done.returncode, json.loads(done.stdout)) == (1, {"error": "no"})


def test_activation_commands(node, hello):
    node.cli("action", "create", "logged", hello)
    activation = node.cli("action", "invoke", "logged", "-p", "a", "1").stdout.split()[-1]
    record = node.record(activation)
    assert json.loads(node.cli("activation", "get", activation, "--json").stdout) == record
    assert json.loads(node.cli("activation", "result", "--last").stdout) == {"a": 1}
    assert node.cli("activation", "logs", activation, "--strip").stdout == "hi \\u{1b}[2J\n"
    _, row = node.cli("activation", "list", "logged").stdout.splitlines()
    cells = [row.split()[index] for index in (2, 3, 5, 6)]
    assert cells == [activation, "cold", "success", "logged:0.0.1"]

    command = [MANX, "activation", "poll", "logged", "--exit", "1", "--data-dir", node.data_dir]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as poll:
        assert "Polling" in poll.stdout.readline()
        newer = node.invoke("logged").json["activationId"]
        polled = poll.stdout.read()
    assert f"({newer})" in polled
    assert activation not in polled


def test_the_server_is_found_by_flags_or_by_wsks_file(node, tmp_path):
    key = node.cli("namespace", "create", "team").stdout.strip()
    assert node.cli("namespace", "list").stdout == "guest\nteam\n"
    assert manx("namespace", "list", "--apihost", node.url, "-u", key).stdout == "team\n"
    (tmp_path / "wskprops").write_text(f"\ufeffAPIHOST={node.url}\r\n\r\nAUTH={key}\r\n")
    env = {"WSK_CONFIG_FILE": str(tmp_path / "wskprops")}
    assert manx("namespace", "list", env=env).stdout == "team\n"
    assert "cannot read a key" in manx("action", "list", "--data-dir", tmp_path, check=False).stderr


def test_a_stopped_servers_key_goes_to_no_other(tmp_path):
    (tmp_path / "auth").write_text("a:b")
    # The code is missing, so nothing is sent even if the command does pick an address.
    command = ("action", "create", "a", tmp_path / "absent.py")
    done = manx(*command, env={"MANX_DATA_DIR": str(tmp_path)}, check=False)
    assert f"the server of {tmp_path} is not running" in done.stderr


def test_the_examples_do_their_work(node):
    examples.deploy(node)
    resized = node.result("thumbnail", {"image": examples.picture(640, 480), "size": 100})
    assert Image.open(io.BytesIO(base64.b64decode(resized["image"]))).size == (100, 75)
    assert node.result("digits", {"rows": examples.SMUDGED_SEVEN})["digit"] == 7
    order = {"id": "one", "items": {"mug": 2}}
    placed = at_once(lambda _: node.result("order", order), range(8))
    assert sorted(result["repeated"] for result in placed) == [False] + [True] * 7
    assert {result["total_cents"] for result in placed} == {2 * 899 + 495}
    too_many = node.invoke("order", {"id": "two", "items": {"mug": 10**7}}).expect(502)
    assert too_many.json["response"]["result"] == {"error": "not enough stock"}


def test_the_tour_measures_bursts_alone_and_beside_batch_work(start_node, capsys, monkeypatch):
    monkeypatch.setattr(tour, "BURSTS", 1)
    node = start_node()
    tour.give_tour(node)
    assert "under manx batch" in capsys.readouterr().out
    assert node.metric("manx_invocations_total", action="thumbnail", status="success") == 1 + 4 * 64
