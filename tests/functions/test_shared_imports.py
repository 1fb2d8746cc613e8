"""Actions fork from interpreters that already hold the node's packages."""

import subprocess
import sys

import pytest
from support import TestNode, eventually, pairs, texts, zipped

from manx_tools.node import OWN, result_path

# Each import of a package has its own stamp.
STAMPED = "import os\nSTAMP = os.urandom(8).hex()\nSETTING = os.environ.get('SETTING')\n"
PACKAGES = {
    "heavy/__init__.py": f"{STAMPED}import helper",
    "heavy/part.py": STAMPED,
    "helper.py": "WHOSE = 'node'",
    "keyed.py": "import multiprocessing",
    "light.py": STAMPED,
    "noisy.py": f"{STAMPED}print('hello')",
    "nosy.py": f"{STAMPED}URL = os.getenv('REDIS_URL')",
    "sly.py": f"{STAMPED}import ctypes\nctypes.CDLL(None).getenv(b'__OW_ACTION_NAME')",
    "browsing.py": f"{STAMPED}FILES = os.listdir()",
    "configured.py": f"{STAMPED}TEXT = os.path.exists('app.ini') and open('app.ini').read()",
    "greedy.py": f"{STAMPED}ALL = dict(os.environ)",
    "threaded.py": f"{STAMPED}import threading\nthreading.Timer(99, int).start()",
}


@pytest.fixture
def python(tmp_path):
    """An interpreter that has those packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for name, text in PACKAGES.items():
        (packages / name).parent.mkdir(exist_ok=True)
        (packages / name).write_text(text)
    return str(tmp_path / "env/bin/python")


@pytest.fixture
def node(tmp_path, python):
    with TestNode(tmp_path / "node", python=python) as started:
        yield started


def value(node, imports, expression, files=None, key=None, **fields):
    """Deploys a new action, and evaluates the expression in it."""
    name = f"action{len(node.request('GET', f'{OWN}/actions', key=key).json)}"
    source = f"{imports}\ndef main(args): return [{expression}]"
    code = zipped({"__main__.py": source, **(files or {})})
    body = {"exec": {"kind": "python:3", "code": code}, **fields}
    node.request("PUT", f"{OWN}/actions/{name}", body, key).expect(200)
    return node.request("POST", result_path(name), {}, key).expect(200).json[0]


def test_namespaces_share_no_import_and_so_none_of_its_secrets(node):
    keys = [None, *(node.new_namespace(name) for name in ("second", "third"))]
    secret = "keyed.multiprocessing.current_process().authkey.hex()"
    secrets = [{value(node, "import keyed", secret, key=key) for _ in "ab"} for key in keys]
    assert [len(each) for each in secrets] == [1, 1, 1]
    assert len(set.union(*secrets)) == 3


def test_a_namespaces_actions_share_one_import_and_none_of_their_changes(node):
    marking = "from heavy import part\nimport heavy\nheavy.mark = 1"
    stamps = value(node, marking, "[heavy.STAMP, part.STAMP]")
    look = "[heavy.STAMP, heavy.part.STAMP, hasattr(heavy, 'mark')]"
    assert value(node, "import heavy.part", look) == [*stamps, False]
    assert value(node, "import heavy, light", "heavy.STAMP") == stamps[0]
    app = {"app.py": "import heavy"}
    assert value(node, "from app import heavy", "heavy.STAMP", app) == stamps[0]
    fresh = pairs(isolation="fresh")
    assert value(node, "import heavy", "heavy.STAMP", annotations=fresh) == stamps[0]
    assert node.metric("manx_shared_imports") == 2


def test_an_actions_own_modules_win_and_reach_no_other_action(node):
    assert value(node, "import heavy", "heavy.STAMP", {"heavy.py": "STAMP = 'own'"}) == "own"
    helper = {"helper.py": "WHOSE = 'own'"}
    assert value(node, "import heavy", "heavy.helper.WHOSE", helper) == "own"
    assert value(node, "import heavy", "heavy.helper.WHOSE") == "node"
    bundled = {"virtualenv/lib/python3/site-packages/heavy.py": "STAMP = 'own'"}
    assert value(node, "import heavy", "heavy.STAMP", bundled) == "own"


def test_a_package_finds_the_actions_file_that_its_import_looks_for(node):
    look = "[configured.TEXT, configured.STAMP]"
    without = value(node, "import configured", look)
    assert value(node, "import configured", look, {"app.ini": "mine"})[0] == "mine"
    assert value(node, "import configured", look, {"other.ini": "mine"}) == without


def test_what_could_change_an_import_turns_sharing_off(node, tmp_path):
    stamp = value(node, "import light", "light.STAMP")
    setting = "import os\nos.environ['SETTING'] = 'code'\nimport light"
    assert value(node, setting, "light.SETTING") == "code"
    init = [{"key": "SETTING", "value": "init", "init": True}]
    assert value(node, "import light", "light.SETTING", parameters=init) == "init"
    never = pairs(share_import="never")
    assert value(node, "import light", "light.STAMP", annotations=never) != stamp
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "light-2.dist-info").mkdir()
    assert value(node, "import light", "light.STAMP") != stamp


@pytest.mark.parametrize(
    ("package", "why"),
    [
        ("threaded", "threads running"),
        ("noisy", "prints"),
        ("nosy", "reads REDIS_URL"),
        ("sly", "reads __OW_ACTION_NAME"),
        ("browsing", "lists the working directory"),
        ("greedy", "whole environment"),
    ],
)
def test_a_package_that_cannot_be_shared_is_imported_by_each_action(node, package, why):
    assert len({value(node, f"import {package} as package", "package.STAMP") for _ in "ab"}) == 2
    assert node.log.read_text().count(f"will import {package} for itself") == 1
    assert why in node.log.read_text()
    if package == "noisy":
        (record,) = node.get("activations?name=action1&docs=true").json
        assert texts(record) == ["stdout: hello"]


def test_their_number_is_bounded_and_unused_ones_end(tmp_path, python):
    config = "functions.max_shared_imports = 1\nfunctions.keep_alive_seconds = 2"
    with TestNode(tmp_path / "node", config, python) as node:
        value(node, "import heavy", "1")
        assert len({value(node, "import light", "light.STAMP") for _ in "ab"}) == 2
        eventually(lambda: node.metric("manx_shared_imports") == 0)
        assert len({value(node, "import light", "light.STAMP") for _ in "ab"}) == 1


def test_numpy_draws_different_numbers_in_each_action_and_handler(start_node):
    node = start_node()
    imports = "import numpy.random, random\nAT_IMPORT = numpy.random.random()"
    look = "[AT_IMPORT, numpy.random.random(), random.random()]"
    draws = [value(node, imports, look) for _ in "abc"]
    assert len({draw for each in draws for draw in each}) == 9
    assert node.metric("manx_shared_imports") == 1
