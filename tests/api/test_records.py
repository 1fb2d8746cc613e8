"""Records are stored in runs. Pages, counts and limits do not show where one run ends."""

import random

import pytest
from support import at_once

from manx_tools import burst
from manx_tools.node import result_path

NAP = """
    import time
    def main(args):
        time.sleep(args.get("seconds", 0))
        return {"pad": "x" * args.get("pad", 0), "n": args["n"]}
"""
KEPT = 1500


@pytest.fixture
def filled(start_node):
    """Its calls end out of order, in more runs than one window of positions holds."""
    node, chance = start_node(f"records.max_count = {KEPT}"), random.Random(1)
    at_once(lambda name: node.deploy(name, NAP), "abc")
    for first in range(0, 2400, 200):
        odd = [{}] * 50 + [{"seconds": 0.03}, {"pad": 40_000}]
        requests = (
            burst.post(result_path(chance.choice("aabc")), node.key, {"n": n, **chance.choice(odd)})
            for n in range(first, first + 200)
        )
        burst.fire(node.port, list(requests))
    return node


def test_pages_counts_and_tails_agree_across_runs_and_a_restart(filled):
    node = filled

    def listed(query=""):
        pages = (node.get(f"activations?limit=200&skip={n}&{query}") for n in range(0, 1800, 200))
        return [record for page in pages for record in page.json]

    def ids(records):
        return [record["activationId"] for record in records]

    everything = listed()
    assert ids(everything) == sorted(set(ids(everything)), reverse=True)
    assert len(everything) == KEPT
    since, upto = everything[1200]["start"], everything[300]["start"]
    selections = {
        "": everything,
        "name=b": [it for it in everything if it["name"] == "b"],
        f"since={since}&upto={upto}": [it for it in everything if since <= it["start"] <= upto],
    }
    node.stop()
    node.start()
    for query, expected in selections.items():
        assert ids(listed(query)) == ids(expected)
        assert node.get(f"activations?count=true&{query}").json == {"activations": len(expected)}
    assert all(node.get(f"activations/{it}").status == 200 for it in ids(everything[::37]))
    tailed, last = [], "0" * 32
    while page := node.request("GET", f"/manx/v1/activations?after={last}").json:
        tailed += page
        last = page[-1]["activationId"]
    assert sorted(ids(tailed), reverse=True) == ids(everything)
    assert len({record["response"]["result"]["n"] for record in tailed}) == KEPT
