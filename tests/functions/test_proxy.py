"""`manx proxy`, as OpenWhisk's invoker and Knative's broker drive it."""

import os
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest
from cloudevents.v1.conversion import to_binary, to_structured
from cloudevents.v1.http import CloudEvent, from_http
from support import ECHO, GATED, at_once, eventually, manx, needs_root, zipped
from support.proxy import Proxy

from manx_tools.node import MANX, exchange
from manx_tools.redis_server import PASSWORD, RedisServer

END = "XXX_THE_END_OF_A_WHISK_ACTIVATION_XXX\n"
CONTEXT = """
import os, sys
print("loading")
def main(args):
    print("out")
    print("err", file=sys.stderr)
    return {name: os.environ.get(name) for name in args["names"]}
"""
NODE_CONTEXT = (
    "exports.main = ({ names }) => Object.fromEntries(names.map(n => [n, process.env[n]]))"
)
STORING = """
import os, redis
store = redis.Redis.from_url(os.environ["REDIS_URL"], decode_responses=True)
def main(args):
    if args:
        store.mset(args)
    return {key: store.get(key) for key in store.keys()}
"""
# Whether the proxy's entries in /proc show a word to the function.
LOOKING = """
def main(args):
    def shows(name):
        try:
            return args["word"].encode() in open(f"/proc/{args['pid']}/{name}", "rb").read()
        except PermissionError:
            return False
    return [shows("cmdline"), shows("environ")]
"""
EVENT = {"type": "order.placed", "source": "/shop", "id": "7", "subject": "a b"}
ANSWER = """
def main(event):
    return {"specversion": "1.0", "type": "order.seen", "source": "/manx", "data": event}
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*flags, **env):
        started.append(Proxy(tmp_path / f"proxy{len(started)}", *flags, **env))
        return started[-1]

    yield start
    for proxy in started:
        assert proxy.stop() == 0
        assert sorted(os.listdir(proxy.log.parent)) == ["stderr", "stdout"]


@pytest.fixture
def serve(start, tmp_path):
    def serve(code, **env):
        (tmp_path / "function.py").write_text(code)
        return start("--function", tmp_path / "function.py", **env)

    return serve


def test_init_happens_once_and_before_any_run(start):
    proxy = start()
    assert proxy.run({}).status == 500
    assert proxy.init("").status == 403
    assert proxy.post("/init", b"{").status == 400
    assert "SyntaxError" in proxy.init("def (").expect(502).json["error"]
    assert proxy.init(ECHO, main="absent").status == 502
    assert proxy.init(ECHO).expect(200).json == {"ok": True}
    assert set(proxy.init(ECHO).expect(403).json) == {"error"}
    assert proxy.run({"a": "é"}).json == {"a": "é"}


def test_each_run_has_its_context_and_ends_its_log_on_both_streams(start):
    proxy = start(FROM_IMAGE="1")
    proxy.init(CONTEXT, env={"FROM_INIT": 2, "__OW_API_HOST": "init-host"}).expect(200)
    deadline = str(int(time.time() * 1000) + 60_000)
    context = {"activation_id": "abc", "api_key": "k", "action_name": "/n/a", "deadline": deadline}
    expected = {f"__OW_{name.upper()}": value for name, value in context.items()}
    expected |= {"FROM_IMAGE": "1", "FROM_INIT": "2", "__OW_API_HOST": "init-host"}
    assert proxy.run({"names": list(expected)}, **context).json == expected
    assert proxy.run({"names": ["__OW_API_KEY"]}).json == {"__OW_API_KEY": None}
    assert proxy.output.read_text() == "loading\n" + f"out\n{END}" * 2
    assert proxy.log.read_text().endswith(f"\nerr\n{END}err\n{END}")


@pytest.mark.parametrize("code", [CONTEXT, NODE_CONTEXT], ids=["python", "node"])
def test_a_call_has_the_containers_variables_and_every_field_of_its_run(start, code):
    given = {"__OW_API_HOST": "https://whisk", "__OW_ALLOW_CONCURRENT": "true"}
    proxy = start(*("--kind", "nodejs:default") * (code == NODE_CONTEXT), **given)
    proxy.init(code).expect(200)
    names = {"names": [*given, "__OW_IAM_KEY"]}
    assert proxy.run(names, iam_key="k").json == given | {"__OW_IAM_KEY": "k"}
    assert proxy.run(names, api_host="own").json["__OW_API_HOST"] == "own"
    later = proxy.run(names).json
    assert (later["__OW_API_HOST"], later.get("__OW_IAM_KEY")) == ("https://whisk", None)


def test_results_and_failures_have_the_protocols_statuses(start):
    proxy = start()
    proxy.init("import os, time\ndef main(args):\n    return eval(args['do'])\n").expect(200)
    assert proxy.run({"do": "[1]"}).expect(200).json == [1]
    assert "ZeroDivisionError" in str(proxy.run({"do": "1 / 0"}).expect(200).json["error"])
    assert proxy.run({"do": "'text'"}).status == 502
    assert proxy.run({"do": "os._exit(1)"}).status == 502
    late = proxy.run({"do": "time.sleep(60)"}, deadline=int(time.time() * 1000) + 300)
    assert "deadline" in late.expect(502).json["error"]
    assert proxy.run({"do": "{}"}).expect(200).json == {}
    assert proxy.output.read_text().count(END) == 6


def test_zips_and_node_code_run(start):
    for files in ({"__main__.py": CONTEXT}, {"index.js": NODE_CONTEXT}):
        proxy = start()
        proxy.init(zipped(files), binary=True).expect(200)
        for name in "ab":
            reply = proxy.run({"names": ["__OW_NAMESPACE"]}, namespace=name)
            assert reply.json == {"__OW_NAMESPACE": name}


def test_runs_overlap_on_one_import(start, tmp_path):
    def call(number):
        if number == 20:
            eventually(lambda: started.exists() and len(started.read_text()) == 20)
            return gate.touch()
        return proxy.run({"started": str(started), "gate": str(gate)}).json

    proxy, started, gate = start(), tmp_path / "started", tmp_path / "gate"
    proxy.init(f"print('loading')\nif True:{GATED}").expect(200)
    assert at_once(call, range(21))[:20] == [{"passed": True}] * 20
    assert proxy.output.read_text() == "loading\n" + END * 20


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path / "redis") as started:
        yield started


@pytest.fixture
def container(start, redis):
    def container(namespace, **env):
        proxy = start("--redis", redis.url(), **env)
        proxy.init(STORING, env={"__OW_NAMESPACE": namespace} if namespace else {}).expect(200)
        return proxy

    return container


def test_containers_on_one_redis_have_their_own_namespaces_keys(container):
    alice, bob = container("alice"), container("bob")
    assert alice.run({"a": "1"}, namespace="alice").json == {"a": "1"}
    assert bob.run({"b": "2"}, namespace="bob").json == {"b": "2"}
    assert container("alice").run({}).json == {"a": "1"}
    assert bob.run({}, namespace="alice").status == 403

    told_late = container(None)
    assert told_late.run({}, namespace="bob").json == {"b": "2"}
    assert told_late.run({}, namespace="alice").status == 403
    assert container(None, __OW_NAMESPACE="bob").run({}).json == {"b": "2"}


def test_the_urls_database_is_the_first_namespaces(container, redis):
    redis.client().set("old", "kept")
    for namespace in (None, "guest"):
        assert container(namespace).run({}).json == {"old": "kept"}
    assert container("shop", MANX_FIRST_NAMESPACE="shop").run({}).json == {"old": "kept"}
    assert container("guest", MANX_FIRST_NAMESPACE="shop").run({}).json == {}


def test_only_the_first_namespace_is_served_if_a_function_could_log_in_itself(start, tmp_path):
    with RedisServer(tmp_path / "open", password="") as server:
        (tmp_path / "manx.toml").write_text(f'storage.redis = "{server.url()}"')
        for flags, cause in [
            (("--redis", server.url()), "without a password"),
            (("--config", tmp_path / "manx.toml"), "in the configuration file"),
        ]:
            proxy = start(*flags)
            refused = proxy.init(STORING, env={"__OW_NAMESPACE": "bob"}).expect(502)
            assert cause in refused.json["error"]
            proxy.init(STORING, env={"__OW_NAMESPACE": "guest"}).expect(200)
            assert proxy.run({"a": "1"}).json == {"a": "1"}


@needs_root
def test_a_function_is_not_shown_the_password_that_the_proxy_was_given(redis):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        os.chmod(name, 0o777)
        as_nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
        user = {"command": (*as_nobody, shutil.copy(MANX, name)), "python": "/usr/bin/python3"}
        ways = [(("--redis", redis.url()), {}), ((f"--redis={redis.url()}",), {})]
        for number, (flags, env) in enumerate([*ways, ((), {"MANX_REDIS": redis.url()})]):
            with Proxy(Path(name, str(number)), *flags, **user, **env) as proxy:
                proxy.init(LOOKING).expect(200)
                assert proxy.run({"pid": proxy.process.pid, "word": PASSWORD}).json == [False] * 2


def test_a_knative_function_answers_http_on_its_port(serve):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    proxy = serve("def main(args):\n    return args.get('reply') or args\n", PORT=str(port))
    assert proxy.port == port
    seen = proxy.post("/orders?a=1", {"b": 2}).json
    assert (seen["a"], seen["b"], seen["__ow_path"]) == ("1", 2, "/orders")
    page = proxy.post("/", {"reply": {"statusCode": 201, "body": "<p>"}})
    assert (page.status, page.body) == (201, b"<p>")
    assert proxy.post("/", {"reply": {"error": "secret"}}).status == 500
    assert exchange(port, "GET", "/healthz").status == 200


@pytest.mark.parametrize("mode", [to_binary, to_structured])
def test_an_event_goes_in_and_an_event_comes_out(serve, mode):
    headers, body = mode(CloudEvent(EVENT | {"datacontenttype": "application/json"}, {"n": 1}))
    headers = {name.title(): value for name, value in headers.items()}
    reply = serve(ANSWER).post("/", body, headers).expect(200)
    answer = from_http(dict(reply.headers), reply.body)
    assert answer["type"] == "order.seen"
    assert (EVENT | {"data": {"n": 1}}).items() <= answer.data.items()


def test_an_event_is_acknowledged_retried_or_refused(serve):
    def send(data, media="application/json", **changes):
        headers = {f"ce-{name}": value for name, value in (EVENT | changes).items()}
        return proxy.post("/", data, {"Content-Type": media, "ce-specversion": "1.0", **headers})

    proxy = serve("def main(event):\n    print(event.get('data_base64') or 1 / event['data'])\n")
    assert [send(data).status for data in (1, 0, b"{")] == [204, 500, 400]
    assert send(b"\xff", "image/png").status == 204
    assert proxy.output.read_text() == "1.0\n/w==\n"
    proxy = serve("def main(event):\n    return {'statusCode': len(event['data'])}\n")
    assert [send(b"[" * size, "text/plain").status for size in (200, 429)] == [204, 429]
    assert "has no source" in send(1, source="").expect(400).json["error"]
    assert send([], "application/cloudevents-batch+json").status == 415


def test_a_function_that_cannot_load_ends_the_container(tmp_path):
    (tmp_path / "broken.py").write_text("import absent_module")
    flags = ("--listen", "127.0.0.1:0", "--python", sys.executable)
    done = manx("proxy", *flags, "--function", tmp_path / "broken.py", check=False)
    assert (done.returncode, "absent_module" in done.stderr) == (1, True)


def test_a_stop_lets_a_running_call_finish(serve, tmp_path):
    def act(is_caller):
        if is_caller:
            return proxy.post("/", {"started": str(started), "gate": str(gate)}).json
        eventually(started.exists)
        proxy.process.terminate()
        time.sleep(0.2)
        return gate.touch()

    proxy, started, gate = serve(f"if True:{GATED}"), tmp_path / "started", tmp_path / "gate"
    assert at_once(act, [True, False])[0] == {"passed": True}
    proxy.process.wait()
