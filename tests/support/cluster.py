import base64
import contextlib
import hashlib
import json
import subprocess

import pytest

from manx_tools.cluster import CACHED, EtcdServer, member_flags
from manx_tools.redis_server import RedisServer
from support import TestNode, eventually, pairs
from support.slow_relay import Relay
from support.storage import TELL_URL

LEASE_SECONDS = 2


class Cluster(contextlib.ExitStack):
    """Nodes on loopback, by name."""

    def __init__(self, folder, names="abc", config="", etcd=None, relayed=False):
        super().__init__()
        self.folder, self.config, self.nodes = folder, config, {}
        self.etcd = self.enter_context(etcd or EtcdServer(folder))
        self.redis = self.enter_context(RedisServer(folder, "--appendonly", "yes"))
        self.relay = self.enter_context(Relay(self.redis.port)) if relayed else self.redis
        for name in names:
            self.add(name)
        if names:
            self.await_ready()

    def add(self, name, *flags, config="", folder=None):
        config = f"cluster.lease_seconds = {LEASE_SECONDS}\n{self.config}\n{config}"
        config = config if "storage.cache =" in config else f"{CACHED}\n{config}"
        flags = (*member_flags(name, self.etcd, self.redis.url(port=self.relay.port)), *flags)
        node = self.enter_context(TestNode(self.folder / (folder or name), config, flags=flags))
        self.nodes[name] = node
        return node

    def await_ready(self, names=None):
        """Until each of these sees just these, and has heard from all."""
        names = sorted(names or self.nodes)
        for name in names:
            eventually(lambda name=name: ready(self.nodes[name]) == names)

    def __getitem__(self, name):
        return self.nodes[name]

    def __iter__(self):
        return iter(self.nodes.values())


def encoded(text):
    """As etcd's JSON gateway takes keys and values."""
    return base64.b64encode(text.encode()).decode()


def refusal(cluster, name, *flags, **options):
    with pytest.raises(RuntimeError) as refused:
        cluster.add(name, *flags, **options)
    return str(refused.value)


def certify(folder, name, authority=None):
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-subj", f"/O={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
    if authority:
        command += ["-CA", f"{authority}.pem", "-CAkey", f"{authority}.key"]
        command += [
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.pem", folder / f"{name}.key"


def ready(node):
    nodes = json.loads(node.cli("cluster", "status", "--json").stdout)["nodes"]
    return [it["name"] for it in nodes if it["report"] and it["report"]["has_lease"]]


def local_storage_url(node):
    if node.get("actions/local-url").status == 404:
        node.deploy("local-url", TELL_URL, annotations=pairs(node="*"))

    def attempt():
        record = node.invoke("local-url").expect(200).json
        is_own = node_of(record["activationId"]) == node.data_dir.parent.name
        return is_own and record["response"]["result"]["url"]

    return eventually(attempt)


def node_of(activation_id):
    """An id has a hash of its node's name."""
    digests = {hashlib.sha256(name.encode()).hexdigest()[:8]: name for name in "abcd"}
    return digests[activation_id[16:24]]


def ran_on(node, action, payload=None):
    return node_of(node.invoke(action, payload).expect(200).json["activationId"])
