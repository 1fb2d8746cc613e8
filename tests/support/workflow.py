import contextlib
import http.server
import json
import sys
import threading

from support import ECHO, pairs

RUNS = "/manx/v1/workflows/runs"


def tree(step):
    """A name stands for its action, and a list for a sequence."""
    if isinstance(step, str):
        return {"type": "action", "name": step}
    return part("sequence", *step) if isinstance(step, list) else step


def part(kind, *components, **fields):
    steps = ("test", "consequent", "alternate", "body", "handler", "finalizer")
    fields = {key: tree(value) if key in steps else value for key, value in fields.items()}
    return {"type": kind, "components": [tree(each) for each in components], **fields}


def put_workflow(node, name, body, /, **annotations):
    definition = {"version": 1, "body": tree(body)}
    annotations = pairs(workflow_definition=definition, **annotations)
    return node.put(name, {"exec": {"kind": "python:3", "code": ECHO}, "annotations": annotations})


def traced(node, name, payload=None):
    """Its record, and its timeline's stages."""
    record = node.invoke(name, payload).json
    run = node.request("GET", f"{RUNS}/{record['activationId']}").expect(200).json
    return record, run["stages"]


def fates(stages, action):
    """What became of each of its runs. One that began early and committed is "early"."""
    own = [stage for stage in stages if stage["action"] == action]
    return ["early" if stage["turn_us"] is not None else stage["fate"] for stage in own]


def deploy_file(node, name, path, *flags, check=True):
    return node.cli(
        "workflow", "deploy", name, path, "--python", sys.executable, *flags, check=check
    )


@contextlib.contextmanager
def listening():
    """Gives a port, and the list of the paths that are asked for."""
    paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(len(self.path)).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server.server_port, paths
        server.shutdown()


# Every stage of a test: it runs the statements that its input has under its own name.
SCRIPTED = """
    import os, time
    import manx, redis
    store = redis.Redis.from_url(os.environ["REDIS_URL"], decode_responses=True)
    left = []
    def main(args):
        # Nothing is started beside a briefer stage.
        time.sleep(0.002)
        scope = globals() | {"args": args, "result": args}
        exec(args.get(os.environ["__OW_ACTION_NAME"].rpartition("/")[2], ""), scope)
        return scope["result"]
"""
# Long enough for the stages after it to finish on a busy machine.
NAP = "time.sleep(0.25)"


def trained(node, body, payload=None, rounds=5):
    """Deploys `flow`, which speculates, and shows it some runs."""
    put_workflow(node, "flow", body, speculate=True).expect(200)
    for _ in range(rounds):
        node.result("flow", payload)


def finished_early(stages, action):
    last = [stage for stage in stages if stage["action"] == action][-1]
    return last["turn_us"] is not None and last["end_us"] < last["turn_us"]
