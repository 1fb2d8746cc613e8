"""Each handler has its own files, and what calls leave cannot make later ones fail for good."""

import pytest
from support import EVALUATE, at_once, eventually, pairs, zipped

SCRIBBLER = """
import os, time
FOLDERS = ("/tmp", "/dev/shm", os.path.dirname(__file__))
for folder in FOLDERS:
    with open(f"{folder}/work", "x") as file:
        file.write("import")
OBSTACLE

def main(args):
    for folder in FOLDERS:
        with open(f"{folder}/work", "a") as file:
            file.write(f" {args['n']}")
    time.sleep(args.get("sleep", 0))
    return [open(f"{folder}/work").read() for folder in FOLDERS]
"""
NODE_SCRIBBLER = """
const fs = require("fs");
const paths = ["/tmp", "/dev/shm", __dirname].map((folder) => `${folder}/work`);
paths.forEach((path) => fs.writeFileSync(path, "import", { flag: "wx" }));
exports.main = async ({ n, sleep = 0 }) => {
  paths.forEach((path) => fs.appendFileSync(path, ` ${n}`));
  await new Promise((end) => setTimeout(end, sleep * 1000));
  return paths.map((path) => fs.readFileSync(path, "utf8"));
};
"""


def deploy_scribbler(node, name, way):
    if way == "node":
        code = zipped({"index.js": NODE_SCRIBBLER})
        node.put(name, {"exec": {"kind": "nodejs:default", "code": code}}).expect(200)
        return
    annotations = {"never": {"share_import": "never"}, "allocator": {"allocator": "jemalloc"}}
    code = SCRIBBLER.replace("OBSTACLE", "os.pipe()" if way == "obstacle" else "")
    node.deploy(name, zipped({"__main__.py": code}), annotations=pairs(**annotations.get(way, {})))


WAYS = ["forked", "obstacle", "never", "allocator", "node"]


@pytest.mark.parametrize("way", WAYS)
def test_overlapping_calls_never_see_each_others_files(node, way):
    deploy_scribbler(node, way, way)
    seen = at_once(lambda n: node.result(way, {"n": n, "sleep": 3}), range(4))
    assert seen == [[f"import {n}"] * 3 for n in range(4)]


@pytest.mark.parametrize("way", WAYS)
def test_files_last_across_the_calls_of_a_handler(node, way):
    deploy_scribbler(node, way, way)
    assert [node.result(way, {"n": n}) for n in range(3)][-1] == ["import 0 1 2"] * 3


def test_a_file_that_the_import_left_open_is_each_handlers_own(node):
    code = """
        import time
        log = open("/tmp/log", "a")
        log.write("header ")
        def main(args):
            print(args["n"], end="", file=log, flush=True)
            time.sleep(1.5)
            return [open("/tmp/log").read()]
    """
    node.deploy("logs", code)
    seen = at_once(lambda n: node.result("logs", {"n": n}), range(3))
    assert seen == [[f"header {n}"] for n in range(3)]


def test_a_function_that_leaks_files_goes_on_working(node):
    code = """
        import os
        def main(args):
            with open(f"/tmp/{os.urandom(8).hex()}", "wb") as file:
                for _ in range(30):
                    file.write(bytes(2**20))
    """
    node.deploy("leaks", code, limits={"memory": 128})
    fates = "".join(".x"[node.invoke("leaks").status != 200] for _ in range(16))
    assert "xx" not in fates, fates


@pytest.mark.parametrize(
    ("damage", "victim"),
    [
        ("open('/tmp/lock', 'x') and 1", "open('/tmp/lock', 'x') and os.remove('/tmp/lock')"),
        ("os.remove('data')", "open('data').read()"),
        ("[os.mkdir('/tmp/in'), os.chdir('/tmp/in'), os.rmdir('/tmp/in')]", "os.getcwd()"),
        ("[resource.setrlimit(7, (400, 400)), *(libc.dup(0) for _ in range(400))]", "os.pipe()"),
    ],
    ids=["lock file", "deleted file", "deleted folder", "descriptors"],
)
@pytest.mark.parametrize("fails_by", ["raising", "returning"])
def test_what_one_call_leaves_does_not_fail_later_ones_for_good(node, damage, victim, fails_by):
    ending = "raise" if fails_by == "raising" else "return {'error': 'failed'}"
    code = EVALUATE.replace("return [type(error).__name__]", ending)
    node.deploy("spoils", zipped({"__main__.py": code, "data": "text"}))
    node.evaluate("spoils", damage)
    statuses = [node.invoke("spoils", {"do": victim}).status for _ in range(5)]
    assert statuses == [502, 502, 502, 200, 200]


def test_failures_alone_do_not_cost_a_handler_its_globals_or_its_cache(node):
    code = """
        calls = []
        def main(args):
            calls.append(args)
            if "cache" in args:
                open("/tmp/cache", "w").close()
            return {"error": "not found"} if "missing" in args else [len(calls) / args["by"]]
    """
    node.deploy("warm", code)
    for _ in range(5):
        node.invoke("warm", {"by": 0}).expect(502)
    assert node.result("warm", {"by": 1}) == [6]

    node.deploy("warm", code)
    for _ in range(5):
        node.result("warm", {"cache": True, "by": 1})
        node.invoke("warm", {"missing": True}).expect(502)
    assert node.result("warm", {"by": 1}) == [11]


def test_files_count_towards_the_memory_budget(start_node):
    node = start_node("functions.memory_budget_mib = 100")
    node.deploy("hoards", EVALUATE)
    fill = "[f.write(bytes(2**20)) for f in [open('/tmp/f', 'wb')] for _ in range(150)]"
    node.evaluate("hoards", fill)
    eventually(lambda: not node.processes())
