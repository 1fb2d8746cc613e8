"""What `manx` uploads for a folder, what an update keeps, and finding the records afterwards."""

import base64
import io
import json
import re
import signal
import subprocess
import zipfile

import pytest
from support import ECHO, at_once, pairs

from manx_tools.node import MANX

TWO_MAINS = "def main(args): return {'ran': 'main'}\ndef handle(args): return {'ran': 'handle'}\n"


def folder_of(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def deployed(node, folder):
    """The files that the server has, and what the command said."""
    said = node.cli("action", "update", "packed", folder).stderr
    code = base64.b64decode(node.get("actions/packed").json["exec"]["code"])
    names = zipfile.ZipFile(io.BytesIO(code)).namelist()
    return {name for name in names if not name.endswith("/")} - {"__main__.py"}, said


def test_secrets_and_history_stay_behind(node, tmp_path):
    secrets = [".env", ".env.production", ".env~", "..env.swp", ".env.swp", "prod.env", ".envrc"]
    secrets += ["lib/.env", ".npmrc", ".git/config", "lib/.git", ".ssh/id_rsa"]
    kept = {".environment", "env.py", "lib/cacert.pem", "node_modules/a/env/index.js"}
    files = {
        "__main__.py": ECHO,
        ".gitignore": "node_modules",
        **dict.fromkeys([*secrets, *kept], ""),
    }
    names, said = deployed(node, folder_of(tmp_path / "app", files))
    assert names == {*kept, ".gitignore"}
    assert all(f" {name}," in said for name in (".env", ".git/", "lib/.env"))
    assert node.result("packed", {"a": 1}) == {"a": 1}


def test_a_link_or_a_copy_does_not_bring_back_what_is_left_out(node, tmp_path):
    gone = [".env", ".env copy", ".ENV", "#.env#", ".git/config", "lib/own", "lib/key", "out/a"]
    files = {"__main__.py": ECHO, **dict.fromkeys([*gone, "lib/code", "../shared/a"], "")}
    files |= {".manxignore": "/lib/key\nout/\n!wanted", "lib/.manxignore": "own", "../.netrc": ""}
    folder = folder_of(tmp_path / "app", files)
    links = {"settings": ".env", "history": ".git", "config": ".git/config", "mine": "lib/own"}
    links |= {"alias": "lib", "wanted": "out", "login": "../.netrc", "common": "../shared"}
    links |= {".env.local": "../shared/a", "chained": ".env.local"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    names, said = deployed(node, folder)
    assert names == {"lib/code", "alias/code", "wanted/a", "common/a"}
    assert all(f" {name}," in said for name in ("settings", "history/"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ignore_file_is_read_as_git_reads_one(node, tmp_path, encoding):
    rules = "*.log \r\n# remark\r\n\r\n/top\r\ncache/\r\n!keep.log\r\n!.env.public\r\ndocs/**/*.md"
    gone = ["a.log", "top", "lib/cache/x", "docs/a/b.md", "lib/own", ".env"]
    kept = {"keep.log", "lib/top", "cache", "own", "lib/b.log", ".env.public"}
    files = {"__main__.py": ECHO, **dict.fromkeys([*gone, *kept], "")}
    files |= {".manxignore": rules.encode(encoding), "lib/.manxignore": "own\n!b.log\n"}
    names, said = deployed(node, folder_of(tmp_path / "app", files))
    assert names == kept
    assert "left out .env, a.log, top, lib/cache/, lib/own, docs/a/b.md;" in said


def test_a_folder_that_cannot_be_packed_rightly_is_not_deployed(node, tmp_path):
    def refusal():
        return node.cli("action", "create", "never", tmp_path / "app", check=False).stderr

    folder = folder_of(tmp_path / "app", {"__main__.py": ECHO, ".manxignore": "a\nsecret[\n"})
    assert ".manxignore: line 2" in refusal()
    (folder / ".manxignore").write_bytes("clé\n".encode("latin-1"))
    assert "save it as UTF-8" in refusal()
    (folder / ".manxignore").write_text("dangling\n")
    (folder / "dangling").symlink_to("absent")
    (folder / "loop").symlink_to(".")
    assert "loop links to a folder that it is in" in refusal()
    assert node.get("actions/never").status == 404


def test_the_proxy_leaves_them_out_too(tmp_path):
    folder = folder_of(tmp_path / "app", {"__main__.py": ECHO, ".env": "KEY=1"})
    command = [MANX, "proxy", "--listen", "127.0.0.1:0", "--function", folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as proxy:
        said = proxy.stderr.readline()
        proxy.terminate()
    assert "left out .env;" in said


def test_new_code_keeps_the_main_and_the_kind_that_suit_it(node, tmp_path):
    def updated(file, *flags):
        node.cli("action", "update", "kept", tmp_path / file, *flags)
        exec_ = node.get("actions/kept").json["exec"]
        return exec_["kind"], exec_.get("main")

    script = "function main() { return {} }"
    both = {"both/__main__.py": TWO_MAINS, "both/index.js": script}
    folder_of(tmp_path, {"a.py": TWO_MAINS, "a.js": script, "bundle": script, **both})
    updated("a.py", "--main", "handle", "--kind", "python:3.11")
    assert updated("a.py") == ("python:3.11", "handle")
    assert node.result("kept", {}) == {"ran": "handle"}
    assert updated("a.py", "--kind", "python:3") == ("python:3", "handle")
    assert updated("a.js")[1] is None
    updated("a.js", "--kind", "nodejs:18", "--main", "main")
    assert updated("bundle") == updated("both") == ("nodejs:18", "main")
    assert updated("a.py") == ("python:3", None)


@pytest.mark.parametrize("code", ["__main__.py", "."])
def test_main_changes_without_new_code(node, tmp_path, code):
    folder = folder_of(tmp_path / "app", {"__main__.py": TWO_MAINS})
    node.cli("action", "update", "mains", folder / code, "--main", "handle")
    node.cli("action", "update", "mains", "--main", "main")
    assert node.result("mains", {}) == {"ran": "main"}
    assert "needs CODE" in node.cli("action", "update", "none", "--main", "a", check=False).stderr


def test_an_update_keeps_a_parameter_in_the_environment_and_names_those_that_go(node):
    secret = {"key": "TOKEN", "value": "old", "init": True}
    code = "import os\ndef main(args): return [os.environ.get('TOKEN'), args]"
    node.deploy("secretive", code, parameters=[secret, *pairs(a=1, b=2)])
    done = node.cli("action", "update", "secretive", "-p", "TOKEN", "new", "-p", "b", 3)
    assert node.result("secretive", {}) == ["new", {"b": 3}]
    assert done.stderr.endswith("secretive has lost a\n")
    assert node.cli("action", "update", "secretive", "-t", 900).stderr == ""
    for noun in ("package", "trigger"):
        node.cli(noun, "create", noun, "-p", "a", 1)
        assert "has lost a" in node.cli(noun, "update", noun, "-p", "b", 2).stderr


def test_a_packaged_actions_records_are_listed_by_any_of_its_names(node):
    node.write("packages/p")
    for name in ("p/e", "e"):
        node.deploy(name, ECHO)
    inside, outside = (
        node.record(node.invoke_later(name))["activationId"] for name in ("p/e", "e")
    )

    def listed(name):
        found = json.loads(node.cli("activation", "list", name, "--json").stdout)
        return [it["activationId"] for it in found]

    assert [listed(name) for name in ("p/e", "/_/p/e", "/guest/p/e", "guest/p/e")] == [[inside]] * 4
    assert listed("e") == listed("/guest/e") == [outside]
    assert listed("/other/p/e") == []
    assert " p/e:0.0.1\n" in node.cli("activation", "list", "p/e").stdout


def test_poll_misses_nothing_of_a_burst_or_of_a_slow_call(node, tmp_path):
    code = "import os, time\ndef main(args):\n    while args and not os.path.exists(args['gate']):"
    node.deploy("busy", code + "\n        time.sleep(0.01)\n    return {}")
    node.record(node.invoke_later("busy"))
    slow = node.invoke_later("busy", {"gate": str(tmp_path / "gate")})
    command = [MANX, "activation", "poll", "busy", "--exit", "30", "--data-dir", node.data_dir]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as poll:
        assert "Polling" in poll.stdout.readline()
        poll.send_signal(signal.SIGSTOP)
        try:
            burst = at_once(lambda _: node.invoke("busy").json["activationId"], range(250), 4)
            (tmp_path / "gate").touch()
            node.record(slow)
        finally:
            poll.send_signal(signal.SIGCONT)
        seen = []
        for line in poll.stdout:
            seen += re.findall(r"\((\w+)\)", line)
            if slow in line:
                break
        poll.terminate()
    assert sorted(seen) == sorted([*burst, slow])
