"""`isolation: fresh`: nothing that a call changes reaches the next."""

import time

import pytest
from support import EVALUATE, annotation, at_once, eventually, pairs, texts, zipped

FRESH = {"isolation": "fresh"}

VANDAL = """
import os, shutil
state = []
for folder in (".", "/tmp", "/dev/shm"):
    with open(f"{folder}/imported", "w") as file:
        file.write("import")
log, source = open("/tmp/log", "a"), open("data/file")
OBSTACLE

def main(args):
    def read(path):
        with open(path) as file:
            return file.read()
    folders = (os.path.dirname(__file__), "/tmp", "/dev/shm")
    seen = {
        "memory": [len(state), os.environ.get("MARK")],
        "files": [read(f"{folder}/imported") for folder in folders],
        "new": [os.path.exists(f"{folder}/new") for folder in folders],
        "others": [read("data/file"), read("/tmp/log"), source.read(), sorted(os.listdir("data"))],
    }
    state.append(1)
    os.environ["MARK"] = "1"
    for path in [f"{folder}/{name}" for folder in folders for name in ("imported", "new")]:
        with open(path, "w") as file:
            file.write("call")
    print("call", file=log, flush=True)
    with open(f"/proc/self/fd/{source.fileno()}", "w") as file:
        file.write("call")
    shutil.rmtree("data")
    os.mkdir("data")
    return {**seen, "emptied": os.listdir("data")}
"""
UNTOUCHED = {
    "memory": [0, None],
    "files": ["import"] * 3,
    "new": [False] * 3,
    "others": ["zip", "", "zip", ["file"]],
    "emptied": [],
}


@pytest.mark.parametrize(
    ("obstacle", "choice"),
    [("", "auto"), ("", "never"), ("pipe = os.pipe()", "auto"), ("pipe = os.pipe()", "always")],
)
def test_memory_and_files_start_as_the_import_left_them(node, obstacle, choice):
    code = zipped({"__main__.py": VANDAL.replace("OBSTACLE", obstacle), "data/file": "zip"})
    node.deploy("vandal", code, annotations=pairs(**FRESH, share_import=choice))
    assert [node.result("vandal") for _ in range(4)] == [UNTOUCHED] * 4
    assert at_once(lambda _: node.result("vandal"), range(8)) == [UNTOUCHED] * 8


def test_the_import_runs_once_and_handlers_are_forked_before_their_calls(node):
    code = """
        import os, random, time
        print("imported")
        os.register_at_fork(after_in_child=lambda: globals().update(forked=time.time()))
        def main(args):
            return {"forked": forked, "draw": random.random()}
    """
    node.deploy("ahead", code, annotations=pairs(**FRESH))
    assert texts(node.invoke("ahead").json) == ["stdout: imported"]
    draws = set()
    for _ in range(4):
        eventually(lambda: node.metric("manx_handlers", action="ahead", state="idle") == 2)
        sent, record = time.time(), node.invoke("ahead").json
        assert record["response"]["result"]["forked"] < sent
        assert (record["logs"], annotation(record, "initTime")) == ([], None)
        draws.add(record["response"]["result"]["draw"])
    assert len(draws) == 4


def test_brief_calls_under_load_never_share_a_process(node):
    code = "calls = []\ndef main(args):\n calls.append(args)\n return calls"
    node.deploy("brief", code, annotations=pairs(**FRESH))
    results = at_once(lambda n: node.result("brief", {"n": n}), range(200), 16)
    assert results == [[{"n": n}] for n in range(200)]
    eventually(lambda: node.metric("manx_handlers", action="brief") <= 2)


def test_a_call_cannot_reach_the_next_by_other_roads(node):
    node.deploy("try", EVALUATE, annotations=pairs(**FRESH))
    node.evaluate("try", "subprocess.Popen(['sleep', '60'], start_new_session=True).pid")
    eventually(lambda: not node.processes("sleep"))
    others = "[p for p in glob.glob('/proc/[0-9]*') if p != f'/proc/{os.getpid()}']"
    assert len(node.evaluate("try", others)) >= 3
    paths = f"[p + name for p in {others} for name in ('/mem', '/root/tmp', '/cwd')]"
    reachable = f"[path for path in {paths} if libc.open(path.encode(), 0) > 0]"
    assert node.evaluate("try", reachable) == []
    for refused in ("os.chroot('/tmp')", "resource.prlimit(2, resource.RLIMIT_NOFILE, (9, 9))"):
        assert node.evaluate("try", refused) == "PermissionError"
    assert node.evaluate("try", "libc.shmget(1, 4096, 0o1600)") == -1


def test_the_mode_follows_the_annotation(node):
    node.deploy("counter", "n = []\ndef main(args):\n n.append(1)\n return [len(n)]")
    for mode, counts in (("fresh", [[1], [1]]), ("reuse", [[1], [2]])):
        node.put("counter", {"annotations": pairs(isolation=mode)}).expect(200)
        assert [node.result("counter") for _ in counts] == counts
    refusal = node.put("counter", {"annotations": pairs(isolation="frsh")}).expect(400)
    assert '"reuse" or "fresh"' in refusal.json["error"]


def test_what_an_import_set_up_works_in_each_call(node):
    code = """
        import grp, numpy.random, os, signal
        generator = numpy.random.default_rng()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.makedirs("/tmp/made/inner")
        def main(args):
            if os.getuid() > 65535:
                os.rename("/tmp/made", "/tmp/moved")
            is_kept = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
            return [generator.spawn(1)[0].random(), is_kept, grp.getgrgid(os.getgid()).gr_name]
    """
    node.deploy("prepared", code, annotations=pairs(**FRESH))
    first, second = (node.result("prepared") for _ in "ab")
    assert (first[0] != second[0], first[1]) == (True, True)
