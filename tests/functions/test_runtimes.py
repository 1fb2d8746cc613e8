"""Node.js actions, and native ones."""

import base64
import os
import shutil
import subprocess
import textwrap
import time

import pytest
from support import annotation, at_once, error_of, pairs, texts, zipped

from manx_tools.node import ROOT

APPLICATION, DEVELOPER = "application error", "action developer error"
WITH_LIBRARY = {
    "index.js": "exports.main = require('lib')",
    "node_modules/lib/index.js": "module.exports = (a) => a",
}
PACKAGE = {
    "app/package.json": '{"main": "src/app", "type": "module"}',
    "app/src/app.js": "await 1; export const main = (a) => a",
}


def deploy(node, name, kind, code, main=None, **fields):
    body = {"exec": {"kind": kind, "code": textwrap.dedent(code), "main": main}, **fields}
    return node.put(name, body)


def script(node, name, code, main=None, **fields):
    deploy(node, name, "nodejs:default", code, main, **fields).expect(200)


@pytest.mark.parametrize(
    ("code", "main"),
    [
        ("function main(args) { return args } // no newline", None),
        ("\ufeff#!/usr/bin/env node\r\nconst main = async (args) => args;\r\n", None),
        ("exports.main = (args) => Promise.resolve(args)", None),
        ("global.main = (args) => args", None),
        ("module.exports = { api: { same: (a) => a, get(a) { return this.same(a) } } }", "api.get"),
        ("import os from 'os'; export function other(args) { return args }", "other"),
        ("async function main(args) { await import('os'); return args }", None),
        (zipped(WITH_LIBRARY), None),
        (zipped(PACKAGE), None),
    ],
    ids=["script", "windows", "exports", "global", "dotted", "module", "import", "zip", "package"],
)
def test_javascript_is_found_however_it_is_written(node, code, main):
    script(node, "echo", code, main, parameters=pairs(a=0, b=[1]))
    record = node.invoke("echo", {"a": "é😀"}).expect(200).json
    assert (record["response"]["result"], record["logs"]) == ({"a": "é😀", "b": [1]}, [])


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("args", None),
        ("({ ...args })", None),
        ("({ moved: [args.alone], half: args.half })", {"moved": [-(10**400)], "half": 0.5}),
        ("[typeof args.id, args.id > 0, args.text]", ["number", True, f'": {2**60 + 1}']),
    ],
)
def test_javascript_hands_long_integers_back_with_their_digits(node, expression, result):
    # The ids round to one Number.
    payload = {"id": 2**60 + 1, "next": 2**60 + 2, "ids": [2**60 + 3, 2**60, 2**60 + 4]}
    payload |= {"alone": -(10**400), "half": 0.5, "text": f'": {2**60 + 1}'}
    payload["escapes"] = "\\a" * 300_000
    script(node, "long", f"const main = (args) => {expression}")
    assert node.result("long", payload) == (result or payload)


def test_javascript_never_hands_back_one_long_integer_for_another(node):
    script(node, "last", "const main = ({ ids }) => ({ last: ids.at(-1) })")
    record = node.invoke("last", {"ids": [2**60 + 1, 2**60 + 2]}).expect(502).json
    assert "send them as strings" in error_of(record)[1]
    assert node.result("last", {"ids": [2**60 + 2]}) == {"last": 2**60 + 2}


def test_javascript_keeps_its_globals_and_sees_each_calls_environment(node):
    code = """
        let calls = 0;
        console.log("loaded");
        function main() {
            console.log("x".repeat(200000));
            return { calls: ++calls, ...process.env, user: require("os").userInfo().uid };
        }
    """
    script(node, "counter", code)
    assert texts(node.invoke("counter").json)[0] == "stdout: loaded"
    record = node.invoke("counter").json
    result = record["response"]["result"]
    assert (result["calls"], result["__OW_ACTIVATION_ID"]) == (2, record["activationId"])
    assert ("LD_PRELOAD" in result, result["user"] != 0) == (False, True)
    assert [len(text) for text in texts(record)] == [200_008]
    node.put("counter", {"annotations": pairs(isolation="fresh")})
    assert [node.result("counter")["calls"] for _ in range(3)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("throw new TypeError('boom')", APPLICATION, "TypeError: boom"),
        ("return Promise.reject({ why: 'no' })", APPLICATION, "{'why': 'no'}"),
        ("return new Promise(() => {})", APPLICATION, "can never settle"),
        ("require('vm').runInNewContext('null.x')", APPLICATION, "TypeError"),
        ("return new Promise(() => setTimeout(() => null.x))", APPLICATION, "TypeError"),
        ("return 'text'", DEVELOPER, "valid JSON"),
        ("args.self = args; return args", DEVELOPER, "circular"),
        ("process.exit(3)", DEVELOPER, "exited with status 3"),
        ("for (;;);", DEVELOPER, "time limits"),
        ("for (const kept = []; ; ) kept.push(Buffer.alloc(1 << 20, 1))", DEVELOPER, "128 MB"),
    ],
)
def test_a_javascript_failure_is_explained_and_the_next_call_works(node, body, status, words):
    code = f"function main(args) {{ if (!args.fail) return; {body} }}"
    script(node, "fails", code, limits={"timeout": 1500, "memory": 128})
    for _ in range(1 if status == DEVELOPER else 2):
        found_status, error = error_of(node.invoke("fails", {"fail": True}).expect(502).json)
        assert (found_status, words in str(error)) == (status, True), error
    assert node.result("fails") == {}


@pytest.mark.parametrize(
    ("code", "words"),
    [("function main( {", "SyntaxError"), ("let a = 1", "no function named 'main'")],
)
def test_javascript_that_does_not_load_says_why(node, code, words):
    script(node, "broken", code)
    assert words in error_of(node.invoke("broken").expect(502).json)[1]


def test_a_stray_javascript_error_is_logged_and_fails_no_other_call(node):
    code = """
        let calls = 0;
        function main() {
            Promise.reject(new Error("forgotten"));
            setTimeout(() => { throw new Error("late") }, 20);
            return [++calls];
        }
    """
    script(node, "careless", code)
    assert "forgotten" in str(node.invoke("careless").expect(200).json["logs"])
    time.sleep(0.1)
    record = node.invoke("careless").expect(200).json
    assert (record["response"]["result"], "late" in str(record["logs"])) == ([2], True)


def test_a_javascript_wait_gives_up_the_core(one_core):
    script(one_core, "waits", "const main = () => new Promise((done) => setTimeout(done, 1000))")
    at_once(lambda _: one_core.result("waits"), range(3))
    assert one_core.metric("manx_invocation_blocked_seconds_sum") > 2.9


def test_the_npm_client_calls_from_inside_an_action(start_node, monkeypatch):
    monkeypatch.setenv("NODE_PATH", str(ROOT / "build/npm/node_modules"))
    node = start_node("functions.max_handlers = 1")
    code = """
        const ow = require("openwhisk")();
        const main = ({ n }) =>
            n ? ow.actions.invoke({ ...waiting, params: { n: n - 1 } }) : { bottom: true };
        const waiting = { name: "down", blocking: true, result: true };
    """
    script(node, "down", code, annotations=pairs(provide_api_key=True))
    assert node.result("down", {"n": 2}) == {"bottom": True}


def test_a_node_without_javascript_says_what_to_install(start_node):
    node = start_node('functions.node = "/no/node"')
    script(node, "echo", "const main = (args) => args")
    assert "Install Node.js" in error_of(node.invoke("echo").expect(500).json)[1]


C = r"""
#include <manx_action.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int importer, calls;
const char *manx_init(void) {
    importer = getpid();
    puts("loaded");
    return getenv("PROBLEM");
}
const char *manx_main(const char *parameters) {
    static char result[256];
    if (strstr(parameters, "crash")) *(volatile int *)0 = 1;
    if (strstr(parameters, "nonsense")) return "{";
    if (strstr(parameters, "nothing")) return NULL;
    if (strstr(parameters, "sleep")) usleep(700000);
    printf("call");
    sprintf(result,
            "{\"importer\": %d, \"pid\": %d, \"calls\": %d, \"draw\": %d, \"id\": \"%s\"}\n",
            importer, getpid(), ++calls, rand(), getenv("__OW_ACTIVATION_ID"));
    return result;
}
const char *echo(const char *parameters) { return parameters; }
"""
CPP = """
#include <manx_action.h>
#include <chrono>
#include <string>
#include <thread>
const char *manx_main(const char *parameters) {
    static std::string result;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    return (result = "[" + std::string(parameters) + "]").c_str();
}
"""
RUST = """
use std::cell::RefCell;
use std::ffi::{c_char, CStr, CString};
thread_local!(static RESULT: RefCell<CString> = RefCell::default());
#[no_mangle]
pub unsafe extern "C" fn manx_main(parameters: *const c_char) -> *const c_char {
    std::thread::sleep(std::time::Duration::from_millis(100));
    let text = CStr::from_ptr(parameters).to_string_lossy();
    RESULT.set(CString::new(format!("[{text}]")).unwrap());
    RESULT.with_borrow(|result| result.as_ptr())
}
"""
SHARED = ("-shared", "-fPIC", "-O2", f"-I{ROOT}/faas/include")
RUSTC = shutil.which("rustc") or os.path.expanduser("~/.cargo/bin/rustc")
COMPILERS = {
    "c": (C, ("cc", *SHARED, "-xc")),
    "c++": (CPP, ("c++", *SHARED, "-xc++")),
    "rust": (RUST, (RUSTC, "--crate-type=cdylib", "--edition=2021", "-Cstrip=symbols")),
}


def build(folder, language):
    source, command = COMPILERS[language]
    subprocess.run([*command, "-", "-o", folder / "action.so"], input=source, text=True, check=True)
    return folder / "action.so"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("c"), "c")


def native(node, name, library, main=None, **fields):
    code = base64.b64encode(library.read_bytes()).decode()
    deploy(node, name, "native", code, main, **fields).expect(200)


def test_a_library_is_loaded_once_and_its_waits_overlap_on_one_core(one_core, library):
    native(one_core, "c", library)
    record = one_core.invoke("c").json
    assert texts(record) == ["stdout: loaded", "stdout: call"]
    assert record["response"]["result"]["id"] == record["activationId"]
    assert annotation(record, "kind") == "native:1"
    results = at_once(lambda _: one_core.result("c", {"sleep": 1}), range(5))
    distinct = [len({result[key] for result in results}) for key in ("importer", "pid", "draw")]
    assert distinct == [1, 5, 5]
    assert one_core.metric("manx_invocation_blocked_seconds_sum") >= 3.5


@pytest.mark.parametrize("language", ["c++", "rust"])
def test_other_languages_build_actions_whose_waits_are_seen(node, tmp_path, language):
    name = language.strip("+")
    node.cli("action", "create", name, build(tmp_path, language))
    assert node.result(name, {"a": 1}) == [{"a": 1}]
    assert node.metric("manx_invocation_blocked_seconds_sum", action=name) >= 0.1


def test_a_librarys_results_and_failures(node, library):
    native(node, "native", library)
    assert node.result("native", {"nothing": 1}) == {}
    assert "valid JSON" in error_of(node.invoke("native", {"nonsense": 1}).json)[1]
    assert "SIGSEGV" in error_of(node.invoke("native", {"crash": 1}).json)[1]
    assert [node.result("native")["calls"] for _ in "ab"] == [1, 2]
    node.put("native", {"annotations": pairs(isolation="fresh")})
    assert [node.result("native")["calls"] for _ in "ab"] == [1, 1]
    native(node, "native", library, "echo")
    for payload in ({"a": "x" * 9000}, {"a": "x"}):
        assert node.result("native", payload) == payload


def test_a_library_that_cannot_run_says_why(node, library, tmp_path):
    def failure():
        return error_of(node.invoke("bad").expect(502).json)[1]

    native(node, "bad", library, "absent")
    assert "exports no function named 'absent'" in failure()
    native(node, "bad", library, parameters=[{"key": "PROBLEM", "value": "no model", "init": True}])
    assert "no model" in failure()
    (tmp_path / "cut.so").write_bytes(library.read_bytes()[:40])
    native(node, "bad", tmp_path / "cut.so")
    assert "too short" in failure()
    for code, words in [(C, "shared library"), (zipped({"a.so": ""}), "no action.so")]:
        assert words in deploy(node, "bad", "native", code).expect(400).json["error"]


def test_the_command_tells_the_kind_from_the_code(node, library, tmp_path):
    (tmp_path / "app/node_modules/x").mkdir(parents=True)
    (tmp_path / "app/node_modules/x/__main__.py").touch()
    (tmp_path / "app/index.js").write_text("exports.main = () => ['js']")
    (tmp_path / "one.mjs").write_text("export default () => ['js']")
    for name in ("app", "one.mjs"):
        node.cli("action", "create", name, tmp_path / name)
        assert node.result(name) == ["js"]
    node.cli("action", "create", "folder", library.parent)
    assert node.result("folder")["calls"] == 1
