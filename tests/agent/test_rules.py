"""Rules for containers and pods, rules that name what is absent, and conf.d, on sysroots.

The real engines, and unlisted work, are in tests/guest.
"""

import contextlib
import hashlib
import json
import lzma
import random
import sqlite3

import pytest
from support import SUPPORT, eventually, manx, needs_root
from support.machines import two_sockets, write_tree

from manx_tools.agent import Agent

DOCKER, PODMAN = "var/lib/docker", "var/lib/containers/storage"
# Podman 4.3.1 wrote this, for `podman create --name job-N --label tier=batch --label n=N`, with N
# from 0 to 59. That is enough for its tree to have branches. The ids are in order of N.
BOLT = SUPPORT / "podman/bolt_state.db.xz"
BOLT_IDS = SUPPORT / "podman/ids.txt"


def plan(root, config, check=True):
    (root / "manx.toml").write_text(config)
    flags = ("--config", root / "manx.toml", "--sysroot", root, "--json")
    done = manx("agent", "--dry-run", *flags, check=check)
    return json.loads(done.stdout) if check else done.stderr


def roles(status):
    return {workload["name"]: workload["role"] for workload in status["workloads"]}


def start(root, config):
    return Agent(root, f"lending.module = false\n{config}", "--sysroot", str(root))


def id_of(name):
    return hashlib.sha256(name.encode()).hexdigest()


def docker(root, name, labels=None, group="docker/{}", data=DOCKER):
    state = {"ID": id_of(name), "Name": f"/{name}", "Config": {"Labels": labels}}
    write_tree(root, {f"{data}/containers/{id_of(name)}/config.v2.json": json.dumps(state)})
    two_sockets(root, group.format(id_of(name)))
    return root / data / "containers" / id_of(name) / "config.v2.json"


def podman(root, name, labels, group):
    (root / PODMAN).mkdir(parents=True, exist_ok=True)
    row = (id_of(name + group), json.dumps({"name": name, "labels": labels}).encode())
    with contextlib.closing(sqlite3.connect(root / PODMAN / "db.sql")) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS ContainerConfig(ID TEXT, JSON TEXT)")
        database.execute("INSERT INTO ContainerConfig VALUES (?, ?)", row)
    two_sockets(root, group.format(row[0]), f"machine.slice/libpod-conmon-{row[0]}.scope")


def bolt(root):
    two_sockets(root, *(f"libpod_parent/libpod-{id}" for id in BOLT_IDS.read_text().split()))
    file = root / PODMAN / "libpod/bolt_state.db"
    file.parent.mkdir(parents=True)
    file.write_bytes(lzma.decompress(BOLT.read_bytes()))
    return file


def test_containers_are_found_by_name_and_label_under_both_engines_and_drivers(tmp_path):
    batch = {"tier": "batch"}
    docker(tmp_path, "web-1", batch)
    docker(tmp_path, "web-2", group="system.slice/docker-{}.scope")
    docker(tmp_path, "index", batch, "harvest.slice/docker-{}.scope")
    docker(tmp_path, "other", {"tier": "batches"})
    docker(tmp_path, "forged", batch, "user.slice/user@1000.service/docker-{}.scope")
    podman(tmp_path, "db", None, "machine.slice/libpod-{}.scope")
    podman(tmp_path, "backup", {"nightly": ""}, "system.slice/backup.service/libpod-payload-{}")
    podman(tmp_path, "encode", batch, "libpod_parent/libpod-{}")
    status = plan(
        tmp_path,
        'primary = [{ container = "web-*" }, { container = "/db", name = "sql", cores = 2 }]\n'
        'harvest = [{ label = "tier=batch" }, { label = "nightly", name = "n" }, { label = "x" }]',
    )
    expected = dict.fromkeys(["web-1", "web-2", "sql"], "primary")
    assert roles(status) == expected | dict.fromkeys(["index", "encode", "n/backup"], "harvest")
    assert status["absent"] == ["x=*"]
    idled = f"{tmp_path}/sys/fs/cgroup/harvest.slice/docker-{id_of('index')}.scope/cpu.idle"
    assert f'index: write "1" to {idled}' in status["changes"]


def test_two_containers_of_one_name_are_told_apart(tmp_path):
    docker(tmp_path, "web")
    podman(tmp_path, "web", None, "libpod_parent/libpod-{}")
    assert len(roles(plan(tmp_path, 'primary = [{ container = "web" }]'))) == 2


def test_podmans_older_database_is_read_and_damage_to_it_is_survived(tmp_path):
    file = bolt(tmp_path)
    config = 'primary = [{ label = "n=7" }]\nharvest = [{ label = "tier=batch" }]'
    expected = {f"job-{number}": "harvest" for number in range(60)} | {"job-7": "primary"}
    assert roles(plan(tmp_path, config)) == expected

    sound, chance = file.read_bytes(), random.Random(1)
    for _ in range(10):
        damaged = bytearray(sound)
        for page in chance.sample(range(0, len(sound), 4096), 20):
            damaged[page + chance.randrange(8, 80)] = chance.randrange(256)
        file.write_bytes(damaged[: chance.randrange(len(sound) // 2, len(sound))])
        assert roles(plan(tmp_path, config)).items() <= expected.items()


def test_a_container_is_read_once_when_it_starts_and_again_at_a_reload(tmp_path):
    with start(two_sockets(tmp_path), 'primary = [{ container = "web*" }]') as agent:
        state = docker(tmp_path, "web")
        eventually(lambda: list(roles(agent.status())) == ["web"])
        state.write_text(state.read_text().replace("/web", "/web-renamed"))
        docker(tmp_path, "web-2")
        eventually(lambda: "web-2" in roles(agent.status()))
        assert "web" in roles(agent.status())
        manx("reload", "--socket", agent.socket)
        assert sorted(roles(agent.status())) == ["web-2", "web-renamed"]
        state.write_text("{")
        manx("reload", "--socket", agent.socket)
        assert "web-renamed" in roles(agent.status())


def test_a_moved_data_root_is_pointed_out_and_can_be_named(tmp_path):
    docker(tmp_path, "web", data="srv/docker")
    config = 'primary = [{ container = "web" }]\n'
    assert "`agent.container_roots`" in plan(tmp_path, config)["notes"][0]
    status = plan(tmp_path, config + 'agent.container_roots = ["/srv/docker"]')
    assert (roles(status), status["notes"]) == ({"web": "primary"}, [])


def pod_group(driver, qos, uid):
    parts = ["kubepods", *([qos] if qos else []), f"pod{uid}"]
    if driver == "cgroupfs":
        return "/".join(parts)
    parts = [part.replace("-", "_") for part in parts]
    return "/".join("-".join(parts[: depth + 1]) + ".slice" for depth in range(len(parts)))


@pytest.mark.parametrize("driver", ["cgroupfs", "systemd"])
@pytest.mark.parametrize("version", [1, 2])
def test_pods_are_found_by_class_and_guaranteed_ones_own_what_they_request(
    tmp_path, driver, version
):
    tree = two_sockets(tmp_path) / "sys/fs/cgroup"
    if version == 1:
        (tree / "cgroup.subtree_control").unlink()
        tree = write_tree(tree / "cpu", {"cpu.shares": 1024})
    pods = {
        "db": (None, 4000),
        "cache": (None, 1500),
        "dns": (None, 100),
        "web": ("burstable", 2000),
        "job": ("besteffort", 0),
        "unlogged": ("besteffort", 0),
    }
    for number, (name, (qos, millicores)) in enumerate(pods.items()):
        uid, shares = f"{number}f-11e9", max(2, millicores * 1024 // 1000)
        weights = {1: {"cpu.shares": shares}, 2: {"cpu.weight": 1 + (shares - 2) * 9999 // 262142}}
        files = {**weights[version], "cpu.idle": 0, f"{id_of(name)}/cpu.idle": 0}
        write_tree(tree / pod_group(driver, qos, uid), files)
        if name != "unlogged":
            (tmp_path / f"var/log/pods/shop_{name}_{uid}").mkdir(parents=True)
    status = plan(
        tmp_path,
        'primary = [{ qos = "Guaranteed" }, { qos = "burstable" }]\n'
        'harvest = [{ qos = "BestEffort" }]\nlending.harvest_cores = 0',
    )
    owned = {
        name: sum(name in core["owners"] for core in status["cores"]) for name in roles(status)
    }
    expected = {"shop/db": 4, "shop/cache": 2, "shop/dns": 10, "shop/web": 10}
    assert owned == expected | {"shop/job": 0, "pod-5f-11e9": 0}


@pytest.mark.parametrize(
    ("config", "problem", "is_refused_by_a_check"),
    [
        ("[[harvest]]\npid = 4194305", "pid 4194305, which is not a running user process", False),
        ('[[primary]]\nunit = "a"\ncpus = "15-16"', "core 16, but only 0-15 are online", True),
        ('[[primary]]\nunit = "a"\ncpus = "99"', "names core 99", True),
        ('[[primary]]\nunit = "a"\ncores = 17', "add up to 17", True),
        ('[agent]\nhousekeeping_cpus = "0-15"', "leaves no core", True),
    ],
)
def test_what_is_absent_is_a_warning_and_other_primaries_are_still_protected(
    tmp_path, config, problem, is_refused_by_a_check
):
    two_sockets(tmp_path, "system.slice/web.service", "system.slice/a.service")
    sound = '[[primary]]\nunit = "web"\n'
    with start(tmp_path, sound + config) as agent:
        assert any("web.service" in core["owners"] for core in agent.status()["cores"])
        lines = manx("status", "--socket", agent.socket).stdout.splitlines()
        assert any(line.startswith("warning: ") and problem in line for line in lines)
        manx("reload", "--socket", agent.socket)
        (logged,) = [line for line in agent.log.read_text().splitlines() if problem in line]
        assert "WARN" in logged
        checked = manx("config", "check", agent.config, "--sysroot", tmp_path, check=False)
        assert checked.returncode == is_refused_by_a_check
        assert problem in checked.stdout + checked.stderr

        agent.config.write_text(sound)
        manx("reload", "--socket", agent.socket)
        assert agent.status()["warnings"] == []
        agent.config.write_text(sound + config)
        reloaded = manx("reload", "--socket", agent.socket, check=False)
        assert reloaded.returncode == is_refused_by_a_check


def test_conf_d_adds_rules_and_overrides_values_in_order_of_name(tmp_path):
    two_sockets(tmp_path, "a", "b", "c")
    files = {
        "20-b.toml": 'agent.housekeeping_cpus = [2]\n[[primary]]\ncgroup = "b"',
        "10-a.toml": "agent.housekeeping_cpus = [1]",
        "20-b.toml.dpkg-old": "not TOML",
        ".#20-b.toml": "not TOML",
    }
    folder = write_tree(tmp_path / "conf.d", files)
    main = 'agent.housekeeping_cpus = [0]\nprimary = [{ cgroup = "a" }]'
    with start(tmp_path, main) as agent:
        status = agent.status()
        assert list(roles(status)) == ["a", "b"]
        assert [core["core"] for core in status["cores"] if core["role"] == "housekeeping"] == [2]
        (folder / "30-c.toml").write_text('[[harvest]]\ncgroop = "c"')
        refusal = manx("reload", "--socket", agent.socket, check=False).stderr
        assert "conf.d/30-c.toml, line 2: unknown key `cgroop`; did you mean `cgroup`?" in refusal
        (folder / "30-c.toml").write_text('[[harvest]]\ncgroup = "c"')
        manx("reload", "--socket", agent.socket)
        assert roles(agent.status())["c"] == "harvest"
    folder.chmod(0o777)
    assert "conf.d must belong to" in plan(tmp_path, main, check=False)


@needs_root
def test_functions_cannot_read_conf_d(tmp_path, start_node):
    folder = write_tree(tmp_path / "node: 0/conf.d", {"limits.toml": "limits.max_actions = 1"})
    node = start_node()
    node.deploy("peek", "import os\ndef main(args):\n    return [os.listdir(args['in'])]")
    assert node.write("actions/another", {"exec": {"kind": "python:3", "code": "1"}}).status == 429
    assert "conf.d" in node.result("peek", {"in": str(folder.parent)})[0]
    assert "limits.toml" not in str(node.invoke("peek", {"in": str(folder)}).body)
