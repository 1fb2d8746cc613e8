import json
import os
import sys

import pytest
from support import TestNode


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long forms")
    parser.addoption(
        "--kernel", action="append", default=[], help="run tests/guest on 6.1, 6.12 or debug"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session")
def sharing(tmp_path_factory):
    """The setting that lets functions see the tests' temporary folders."""
    tmp_path_factory.getbasetemp().chmod(0o755)
    return f"sandbox.writable = [{json.dumps(str(tmp_path_factory.getbasetemp()))}]\n"


@pytest.fixture
def tmp_path(tmp_path):
    """Functions, which are other users, can write here."""
    tmp_path.chmod(0o777)
    return tmp_path


@pytest.fixture(scope="module")
def node(tmp_path_factory, sharing):
    """A node with default settings, shared by a module's tests."""
    with TestNode(tmp_path_factory.mktemp("node"), sharing) as started:
        yield started


@pytest.fixture
def start_node(tmp_path, sharing):
    """Starts nodes of a test's own."""
    nodes = []

    def start(config="", python=sys.executable):
        bom = "\ufeff" * config.startswith("\ufeff")
        config = bom + sharing + config.removeprefix(bom)
        # The space and the colon would split a path in LD_PRELOAD.
        nodes.append(TestNode(tmp_path / f"node: {len(nodes)}", config, python))
        return nodes[-1]

    yield start
    for started in nodes:
        started.stop()


@pytest.fixture
def one_core(start_node):
    return start_node("[dispatch]\ncores = 1")


@pytest.fixture
def two_cores(start_node):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    return start_node("[dispatch]\ncores = 2")
