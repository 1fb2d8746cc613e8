"""`manx alloc`, the TCMalloc library, and the `allocator` annotation."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import manx, pairs

from manx_tools.bench.allocators import CHURN, PROGRAMS
from manx_tools.guest.kernels import run
from manx_tools.node import MANX, ROOT

HAS_HUGEPAGES = "[never]" not in run("cat", "/sys/kernel/mm/transparent_hugepage/enabled")
NEEDS_TWO_CORES = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
THREADS = (
    "[open(f'/proc/self/task/{it}/comm').read().strip() for it in os.listdir('/proc/self/task')]"
)
OWN_MALLOC = """
#include <string.h>
#include <unistd.h>
static char heap[1 << 24], *top = heap;
void *malloc(size_t size) { return (top += (size + 15) & ~15) - ((size + 15) & ~15); }
void *calloc(size_t count, size_t size) { return malloc(count * size); }
void *realloc(void *old, size_t size) { return memcpy(malloc(size), old, old ? size : 0); }
void free(void *old) {}
int main(void) { return usleep(100000); }
"""
# Half of its bytes are in objects that it frees at once, and half in ones that it keeps.
TWO_KINDS = """
#include <stdlib.h>
#include <unistd.h>
int main(void) {
    for (int count = 0; count < 2000000; count++) free(malloc(100));
    for (int count = 0; count < 4000; count++) *(char *)malloc(50000) = 1;
    return usleep(100000);
}
"""


def compiled(folder, source, *flags):
    (folder / "program.c").write_text(source)
    run("cc", "-fno-builtin", "-pthread", "-o", folder / "program", folder / "program.c", *flags)
    return folder / "program"


def alloc(verb, *arguments, check=True, **options):
    return manx("alloc", verb, *arguments, check=check, **options)


@pytest.mark.parametrize("name", ["Python", "Node.js"])
def test_an_interpreter_gives_the_same_answer_on_it(name):
    done = alloc("run", "--", *PROGRAMS[name])
    assert (done.stdout.strip(), done.stderr) == (run(*PROGRAMS[name]).strip(), "")


def test_node_is_compared_although_it_takes_the_address_of_malloc():
    done = alloc("compare", "--json", "--repeats", 3, "--", "node", "-e", "1")
    assert (len(json.loads(done.stdout)), "left out" in done.stderr) == (4, False)


@pytest.mark.parametrize("forks", [100, pytest.param(3000, marks=pytest.mark.full)])
def test_threads_share_objects_and_fork_while_they_do(forks):
    assert int(alloc("run", "--", CHURN, 4, 20_000, forks, timeout=600).stdout) > 10_000


def test_a_process_and_its_forks_have_the_background_thread():
    code = f"""if True:
        import os, sys, time
        child = os.fork()
        while "tcmalloc" not in {THREADS}:
            time.sleep(0.01)
        sys.exit(child and os.wait()[1] + 7)
    """
    done = alloc("run", "--", "/usr/bin/python3", "-c", code, check=False, timeout=20)
    assert (done.returncode, done.stderr) == (7, "")


def test_the_background_thread_does_not_outlive_the_programs_own(tmp_path):
    program = compiled(tmp_path, "#include <pthread.h>\nint main(void) { pthread_exit(0); }")
    assert alloc("run", "--", program, timeout=20).returncode == 0


@NEEDS_TWO_CORES
def test_all_four_designs_are_active_on_a_machine_with_two_cache_domains(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    script = """
        for list in /sys/devices/system/cpu/cpu*/cache/index3/shared_cpu_list; do
            cpu=${list#*/cpu/cpu}; cpu=${cpu%%/*}
            echo $cpu >"$1/$cpu" && mount --bind "$1/$cpu" $list || exit
        done
        "$2" alloc run -- "$3" 4 20000 30 >/dev/null && "$2" alloc status --json
    """
    designs = json.loads(run("unshare", "--mount", "sh", "-c", script, "sh", tmp_path, MANX, CHURN))
    assert [it["is_active"] for it in designs] == [True, True, True, HAS_HUGEPAGES], designs


def test_a_profile_finds_sizes_lifetimes_and_tiers(tmp_path):
    program, page = compiled(tmp_path, TWO_KINDS), tmp_path / "report.html"
    profile = json.loads(alloc("profile", "--json", "--html", page, "--", program).stdout)
    sizes = {it["up_to_bytes"]: it for it in profile["sizes"]}
    small, large = sizes[128], sizes[65536]
    assert (small["objects"], large["objects"]) == pytest.approx((2e6, 4000), rel=0.25)
    assert sum(small["freed"][:4]) > 0.9 * small["objects"]
    assert sum(large["freed"]) == 0
    tiers = profile["at_peak"]
    assert tiers["in_use"] - tiers["rounding"] == pytest.approx(2e8, rel=0.1)
    assert tiers["rounding"] > 0 < tiers["metadata"]
    assert "first resized after 5 s" in str(profile["designs"]) or "one CPU" in str(profile)
    assert page.read_text().count("<svg") == 3


def test_a_profile_follows_children_and_passes_output_on():
    done = alloc("profile", "--", "sh", "-c", f"{CHURN} 2 100000; echo over; exit 3", check=False)
    assert "over\nAbout" in done.stdout
    assert "too few to go by" not in done.stdout
    assert (done.returncode, "exit status: 3" in done.stderr) == (1, True)


def test_a_comparison_recommends_the_one_that_is_really_faster():
    script = 'case "$LD_PRELOAD" in *jemalloc*) sleep 0.01;; *) sleep 0.4;; esac'
    rows = json.loads(alloc("compare", "--json", "--repeats", 5, "--", "sh", "-c", script).stdout)
    assert [it["allocator"] for it in rows] == ["glibc", "tcmalloc", "jemalloc", "mimalloc"]
    assert [it["allocator"] for it in rows if it["is_recommended"]] == ["jemalloc"]
    assert rows[0]["seconds"] > 0.4
    assert rows[0]["peak_rss_mib"] < 8


def test_it_recommends_nothing_without_a_gain_and_leaves_out_what_fails():
    script = """case "$LD_PRELOAD" in *mimalloc*) echo broken >&2; exit 1;; ?*) sleep 0.1;; esac"""
    done = alloc("compare", "--repeats", 3, "--", "sh", "-c", script)
    assert "No recommendation" in done.stdout
    assert "mimalloc is left out: the command failed with exit status: 1: broken" in done.stderr


def test_an_installation_names_what_it_lacks_and_its_drop_in_works(tmp_path):
    prefix = tmp_path / "a prefix"
    (prefix / "bin").mkdir(parents=True)
    program = shutil.copy(MANX, prefix / "bin")
    compare = [program, "alloc", "compare", "--repeats=3", "--", "true"]
    done = subprocess.run(compare, capture_output=True, text=True)
    assert "tcmalloc is not installed; run `make alloc`" in done.stderr
    assert "jemalloc" in done.stdout

    run("make", "-C", ROOT, "install-alloc", f"PREFIX={prefix}")
    drop_in = run(program, "alloc", "drop-in")
    (tmp_path / "x.service").write_text(f"{drop_in}\nExecStart=/bin/true\n")
    assert run("systemd-analyze", "verify", "--man=no", tmp_path / "x.service") == ""
    env = dict(line.split('"')[1].split("=", 1) for line in drop_in.splitlines()[1:])
    maps = subprocess.check_output(["/bin/cat", "/proc/self/maps"], env=env, text=True)
    assert f"{prefix}/lib/libmanx_tcmalloc.so" in maps


@pytest.mark.parametrize("verb", ["run", "compare", "profile"])
def test_a_static_or_setuid_program_is_refused(tmp_path, verb):
    static, script = compiled(tmp_path, "int main(void) {}", "-static"), tmp_path / "script"
    script.write_text(f"#! {static} -x\n")
    script.chmod(0o755)
    setuid = shutil.copy("/bin/true", tmp_path)
    os.chmod(setuid, 0o4755)
    cases = [(static, "statically"), (script, "statically"), (setuid, "setuid"), ("absent", "run")]
    for program, words in cases:
        done = alloc(verb, "--", program, check=False)
        assert (done.returncode != 0, done.stdout) == (True, "")
        assert words in done.stderr


@pytest.mark.parametrize("verb", ["compare", "profile"])
def test_a_program_that_ignores_the_preload_is_not_measured(tmp_path, verb):
    hungry = "import time; held = b'x' * (30 << 20); time.sleep(0.3)"
    own = compiled(tmp_path, OWN_MALLOC)
    for command, words in [
        (["env", "-i", sys.executable, "-c", hungry], "was started without it"),
        ([own], f"its malloc comes from {own}"),
    ]:
        done = alloc(verb, "--", *command, check=False)
        assert (done.returncode, done.stdout) == (1, "")
        assert words in done.stderr
    assert "has a malloc of its own" in alloc("run", "--", own).stderr


ACTION = f"""
    import os, time
    def huge():
        return int(open("/proc/self/smaps_rollup").read().split("AnonHugePages:")[1].split()[0])
    model = b"x" * (32 << 20)
    template = {{"pid": os.getpid(), "threads": {THREADS}, "huge": huge()}}
    def main(args):
        time.sleep(0.2)
        sizes = sum(len(bytes(1000 + it)) for it in range(5000))
        return {{
            "template": template, "pid": os.getpid(), "threads": {THREADS}, "sizes": sizes,
            "maps": open("/proc/self/maps").read(),
        }}
"""


@pytest.mark.parametrize("isolation", ["reuse", "fresh"])
def test_handlers_fork_from_a_template_that_has_no_thread_and_no_hugepages(node, isolation):
    node.deploy("on", ACTION, annotations=pairs(allocator="tcmalloc", isolation=isolation))
    result = node.result("on")
    assert (len(result["template"]["threads"]), result["template"]["huge"]) == (1, 0)
    assert result["pid"] != result["template"]["pid"]
    assert "libtcmalloc.so" in result["maps"]
    assert ("tcmalloc" in result["threads"]) == (isolation == "reuse")
    assert result["sizes"] == sum(range(1000, 6000))


@pytest.mark.parametrize("allocator", ["glibc", "tcmalloc", "jemalloc", "mimalloc"])
def test_an_action_of_either_language_gets_the_allocator_that_it_names(node, allocator):
    script = "exports.main = () => ({maps: require('fs').readFileSync('/proc/self/maps', 'utf8')})"
    annotations = pairs(allocator=allocator)
    node.put("js", {"exec": {"kind": "nodejs:20", "code": script}, "annotations": annotations})
    node.deploy("py", ACTION, annotations=annotations)
    for name in ("js", "py"):
        assert (f"lib{allocator}.so" in node.result(name)["maps"]) == (allocator != "glibc")
    refused = node.put("py", {"annotations": pairs(allocator="hoard")}).expect(400)
    assert '"tcmalloc"' in refused.json["error"]
