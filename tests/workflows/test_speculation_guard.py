"""Side effects wait for a stage's turn, in every runtime."""

import base64
import os
import subprocess

import pytest
from support import TestNode
from support.workflow import NAP, SCRIPTED, fates, finished_early, listening, part, traced, trained

pytestmark = pytest.mark.alone

NODE = """
const [fs, http, children] = ["fs", "http", "child_process"].map(require);
async function main({ effect, folder, port }) {
  await eval(effect);
  return {};
}
"""
# It makes the system call itself, so no library stands in its way.
NATIVE = r"""
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
const char *manx_main(const char *parameters) {
    char path[4096];
    const char *found = strstr(parameters, "\"folder\"");
    if (!strstr(parameters, "mkdir") || sscanf(found, "\"folder\": \"%4000[^\"]", path) != 1)
        return "{}";
    long result = SYS_mkdir;
    __asm__ volatile("syscall" : "+a"(result) : "D"(strcat(path, "/made")), "S"(0777)
                     : "rcx", "r11", "memory");
    return "{}";
}
"""
IMPORTS = """
import asyncio, concurrent.futures.thread, ctypes, mmap, socket, subprocess, tempfile, threading
import urllib.request
"""
PYTHON = IMPORTS + "def main(args):\n    exec(args.get('effect', ''), globals() | args)\n"
YES, NO = (f"result = {{'value': {truth}}}" for truth in (True, False))


@pytest.fixture(scope="module")
def node(tmp_path_factory, sharing):
    library = tmp_path_factory.mktemp("native") / "action.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=NATIVE, text=True, check=True)
    others = {
        "node": ("nodejs:default", NODE),
        "native": ("native", base64.b64encode(library.read_bytes()).decode()),
    }
    with TestNode(tmp_path_factory.mktemp("node"), sharing) as started:
        started.deploy("test", SCRIPTED)
        started.deploy("python", PYTHON)
        for name, (kind, code) in others.items():
            started.put(name, {"exec": {"kind": kind, "code": code}}).expect(200)
        yield started


def guess(node, runtime, truth, training=None, **payload):
    """Runs a stage early, behind a slow test that has always held so far."""
    trained(node, part("if", test="test", consequent=runtime), {"test": YES} | (training or {}))
    record, stages = traced(node, "flow", payload | {"test": f"{NAP}; {YES if truth else NO}"})
    assert record["response"]["success"], record
    return stages


@pytest.mark.parametrize(
    ("runtime", "effect"),
    [
        ("python", "urllib.request.urlopen(f'http://127.0.0.1:{port}/made').read()"),
        ("python", "open(f'{folder}/made', 'w')"),
        ("python", "subprocess.run(['touch', f'{folder}/made'])"),
        ("python", "ctypes.CDLL(None).syscall(83, f'{folder}/made'.encode(), 0o777)"),
        (
            "python",
            "(t := threading.Thread(target=open, args=[f'{folder}/made', 'w'])).start(); t.join()",
        ),
        (
            "python",
            "import manx; manx.invoke('python', {'effect': f'open(\"{folder}/made\", \"w\")'})",
        ),
        ("node", "fs.promises.writeFile(`${folder}/made`, '')"),
        ("node", "new Promise((end) => http.get(`http://127.0.0.1:${port}/made`, end))"),
        ("node", "children.execFileSync('touch', [`${folder}/made`])"),
        ("native", "mkdir"),
    ],
)
def test_an_effect_happens_once_in_its_turn_or_never(node, tmp_path, runtime, effect):
    with listening() as (port, paths):
        payload = {"effect": effect, "folder": str(tmp_path), "port": port}
        assert fates(guess(node, runtime, False, **payload), runtime) == ["mispredicted"]
        assert paths + os.listdir(tmp_path) == []
        stages = guess(node, runtime, True, **payload)
        assert fates(stages, runtime)[0] == "early"
        assert paths + os.listdir(tmp_path) in (["made"], ["/made"])


def test_a_connection_made_earlier_is_held_too(node):
    with listening() as (port, paths):
        connect = f"socket.kept = socket.create_connection(('127.0.0.1', {port}))"
        send = r"socket.kept.send(b'GET /made HTTP/1.0\r\n\r\n'); socket.kept.recv(1)"
        for truth, expected in [(False, []), (True, ["/made"])]:
            stages = guess(node, "python", truth, {"effect": connect}, effect=send)
            assert fates(stages, "python") == ["early" if truth else "mispredicted"]
            assert paths == expected


def test_a_shared_file_is_not_read_before_an_earlier_stage_has_written_it(node, tmp_path):
    trained(node, ["test", "python"])
    write, read = f"{NAP}; open('{tmp_path}/file', 'w')", f"open('{tmp_path}/file')"
    record, stages = traced(node, "flow", {"test": write, "effect": read})
    assert (record["response"]["success"], fates(stages, "python")) == (True, ["early"])


def test_a_link_to_a_shared_file_is_not_read_early_either(node, tmp_path):
    node.deploy("linked", f"import os\nos.symlink('{tmp_path}', 'link')\n{PYTHON}")
    trained(node, ["test", "linked"])
    write, read = f"{NAP}; open('{tmp_path}/file', 'w')", "open('link/file')"
    record, stages = traced(node, "flow", {"test": write, "effect": read})
    assert (record["response"]["success"], fates(stages, "linked")) == (True, ["early"])


def test_a_shared_file_that_is_already_open_is_not_read_early_either(node, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "file").chmod(0o666)
    code = f"file = open('{tmp_path}/file')\ndef main(args):\n    return dict(text=file.read())"
    node.deploy("opened", code)
    trained(node, ["test", "opened"])
    write = f"{NAP}; open('{tmp_path}/file', 'w').write('new')"
    assert node.result("flow", {"test": write}) == {"text": "new"}


# Its first run in a sequence writes the id to a file, and its second reads that.
RELAY = """
    import os, time
    def main(args):
        time.sleep(0.02)
        if "id" in args:
            with open(args["path"], "w") as file:
                file.write(args["id"])
        elif "second" in args:
            return {"read": os.path.exists(args["path"]) and open(args["path"]).read()}
        return {"second": True, "path": args["path"]}
"""


@pytest.mark.parametrize("path", ["/tmp/id", "/dev/shm/id", "id"])
@pytest.mark.parametrize("first_write", [0, 6])
def test_a_stage_reads_the_file_that_an_earlier_stage_of_its_action_wrote(node, path, first_write):
    node.deploy("relay", RELAY)
    trained(node, ["relay", "relay"], {"path": path}, rounds=first_write)
    for number in map(str, range(8)):
        assert node.result("flow", {"path": path, "id": number}) == {"read": number}
    assert node.result("relay", {"path": path, "second": True}) == {"read": "7"}


def test_a_stage_reads_the_file_that_a_direct_call_wrote(node):
    node.deploy("relay", RELAY)
    asking = {"path": "/tmp/id", "second": True}
    trained(node, ["test", "relay"], asking)
    node.result("relay", {"path": "/tmp/id", "id": "direct"})
    record, stages = traced(node, "flow", asking | {"test": NAP})
    assert record["response"]["result"] == {"read": "direct"}
    assert fates(stages, "relay") == ["conflicted", "committed"]


def test_a_stage_that_removes_its_temporary_files_still_starts_early(node):
    tidy = {"effect": "tempfile.NamedTemporaryFile().close()"}
    assert fates(guess(node, "python", True, tidy, **tidy), "python") == ["early"]


@pytest.mark.parametrize(
    ("runtime", "effect"),
    [
        ("python", "print('a log'); open('/etc/passwd').read(); mmap.mmap(-1, 4096)"),
        ("python", "(it := threading.Thread(target=print)).start(); it.join()"),
        ("python", "asyncio.run(asyncio.to_thread(print))"),
        ("python", "tempfile.TemporaryFile().write(b'x')"),
        ("node", "new Promise((end) => setTimeout(end, 5)).then(console.log)"),
        ("node", "fs.promises.readFile('/etc/passwd')"),
        ("native", "nothing"),
    ],
)
def test_what_concerns_only_its_own_process_does_not_wait(node, runtime, effect):
    guess(node, runtime, True, effect=effect)
    assert finished_early(guess(node, runtime, True, effect=effect), runtime)
