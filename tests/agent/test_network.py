"""The guard on a rate-limited link between network namespaces of the test's own.

The delays here are those of the link's queue, so they do not depend on the machine's speed.
"""

import contextlib
import json
import statistics

import pytest
from support import eventually, manx

from manx_tools.bench import network
from manx_tools.bench.neighbours.cells import parent_group
from manx_tools.bench.network import Case, Link
from manx_tools.node import MANX

pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(network.lack() is not None, reason=f"needs {network.lack()}"),
]
# Other work on the machine must not make the guard freeze the job for a core.
CONFIG = "guard.max_delay_us = 1000000\nlending.module = false\n"


@pytest.fixture
def open_link(tmp_path):
    with contextlib.ExitStack() as stack:
        parent = stack.enter_context(parent_group())
        yield lambda case: stack.enter_context(Link(tmp_path, parent, case))


def start_agent(link, config):
    agent = link.agent(CONFIG + config)
    link.callback(manx, "restore", "--state-dir", agent.state_dir)
    link.callback(agent.stop)
    return agent


def harvest_rule(link):
    rule = f"{{ name = 'upload', cgroup = '{link.job.rule}' }}"
    return f"lending.adopt_batch_jobs = false\nharvest = [{rule}]"


def sample(link):
    """The Primary's median latency in milliseconds, and the share of the link in use."""
    with link.load(1) as answers:
        share = link.used_share(1)
    return statistics.median(answer.latency_ms for answer in answers), share


def is_queueing(link):
    return sample(link)[0] > 10


def is_shared(link):
    latency_ms, share = sample(link)
    return latency_ms < 3 and share > 0.15


def cap(agent):
    found = [it["restraint"] for it in agent.status()["workloads"] if it["name"] == "upload"]
    return found[0]["network_cap"] if found else None


def episodes(agent):
    listed = json.loads(manx("why", "--json", "--socket", agent.socket).stdout)
    return [it for it in listed if it["resource"] == "network"]


def test_an_upload_yields_to_a_primary_and_has_the_whole_link_once_that_is_quiet(open_link):
    link = open_link(Case(20, "cubic", 2, is_queue_local=False))
    job = link.enter_context(link.flood(MANX, "batch", "--quiet", "--name", "upload", "--"))
    eventually(lambda: is_queueing(link))

    agent = start_agent(link, "")
    eventually(lambda: is_shared(link) and cap(agent), seconds=40)
    first = episodes(agent)[0]
    assert (first["primary"], first["culprit"], first["helped"]) == ("redis", "upload", True)
    told = " ".join(manx("why", "--socket", agent.socket).stdout.split())
    assert "redis, network: the network's delay was" in told
    assert "culprit was upload, and the guard capped it" in told

    eventually(lambda: not cap(agent), seconds=40)
    eventually(lambda: link.used_share(0.5) > 0.9)
    assert job.poll() is None


def test_a_udp_flood_is_capped_without_errors_and_the_cap_dies_with_the_agent(open_link):
    link = open_link(Case(20, "udp", 1, is_queue_local=True))
    # This agent shares the Primary's namespace, and the other tests' must enter it.
    with link.near.inside():
        agent = start_agent(link, harvest_rule(link))
    job = link.enter_context(link.flood())
    eventually(lambda: is_shared(link) and cap(agent), seconds=40)

    agent.process.kill()
    agent.process.wait()
    eventually(lambda: is_queueing(link))
    assert job.poll() is None


def test_a_link_that_the_primary_does_not_use_is_left_to_the_job(open_link):
    link = open_link(Case(20, "cubic", 2, is_queue_local=False, is_shared=False))
    link.enter_context(link.flood())
    agent = start_agent(link, harvest_rule(link))
    # That is long enough for a cap to come, if the link were shared.
    with link.load(3):
        pass
    eventually(lambda: sample(link)[1] > 0.9 and not cap(agent))
