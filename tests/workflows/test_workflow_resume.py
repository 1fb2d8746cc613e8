"""What becomes of a workflow whose node stops."""

import pytest
from support import error_of, eventually
from support.workflow import part, put_workflow

# Notes each run in a file, and answers differently each time. `gated` waits for a file.
NOTING = """
    import os, time
    def main(args):
        name = os.environ["__OW_ACTION_NAME"].rpartition("/")[2]
        with open(f"{args['folder']}/{name}", "a") as runs:
            runs.write(f"{args.get('token')}\\n")
        while name == "gated" and not os.path.exists(f"{args['folder']}/gate"):
            time.sleep(0.01)
        return args | {"token": os.urandom(8).hex()}
"""
FIRST = """
    def main(args):
        return args["value"][0]
"""
BODY = ["one", "inner", "last"]


@pytest.fixture
def stopped(start_node, tmp_path):
    """Stops a node in the middle of a run, and starts it again."""

    def run(stop, between=lambda node: None, **annotations):
        node = start_node("server.drain_seconds = 0")
        for name in ("one", "two", "side", "gated", "last"):
            node.deploy(name, NOTING)
        node.deploy("first", FIRST)
        put_workflow(node, "inner", ["two", part("parallel", "gated", "side"), "first"])
        put_workflow(node, "flow", BODY, **annotations).expect(200)
        started = node.invoke_later("flow", {"folder": str(tmp_path)})
        eventually((tmp_path / "gated").exists)
        eventually(lambda: node.get("activations?name=side").json)
        between(node)
        getattr(node, stop)()
        (tmp_path / "gate").touch()
        node.start()
        return node, node.record(started)

    return run


def runs(folder, name):
    return (folder / name).read_text().split() if (folder / name).exists() else []


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("stop", ["crash", "stop"])
def test_it_goes_on_from_the_last_stored_stage(stopped, tmp_path, stop, speculate):
    node, record = stopped(stop, resume=True, speculate=speculate)
    assert record["response"]["success"]
    counts = [len(runs(tmp_path, name)) for name in ("one", "two", "side", "gated", "last")]
    assert counts == [1, 1, 1, 2, 1]

    one, inner, last = map(node.record, record["logs"])
    two, gated, side, _ = map(node.record, inner["logs"])
    assert {each["cause"] for each in (two, gated, side)} == {inner["activationId"]}
    for earlier, later in [(one, "two"), (two, "side"), (two, "gated"), (gated, "last")]:
        assert set(runs(tmp_path, later)) == {earlier["response"]["result"]["token"]}
    assert record["response"]["result"] == last["response"]["result"]
    assert len(node.get("activations").json) == 8

    node.crash()
    node.start()
    assert len(node.get("activations").json) == 8


def test_one_that_has_not_opted_in_runs_nothing_twice(stopped, tmp_path):
    _, record = stopped("crash")
    assert error_of(record)[0] == "whisk internal error"
    assert [len(runs(tmp_path, name)) for name in ("gated", "last")] == [1, 0]


def test_one_that_was_changed_meanwhile_ends_with_an_error(stopped, tmp_path):
    def change(node):
        put_workflow(node, "flow", BODY[::-1], resume=True).expect(200)

    _, record = stopped("crash", change, resume=True)
    assert "could not be resumed" in error_of(record)[1]
    assert runs(tmp_path, "last") == []
