"""Back ends against software: DSA as emulated, DPDK on its virtual devices, and QPL if built."""

import json
import struct

import pytest
from support.flow import PROGRAMS, TEXT, differential, flow_command

from manx_tools.node import ROOT

EAL = "dpdk=--no-huge --no-pci --no-shconf --no-telemetry -m 128 --log-level=*:critical"
DEVICE = {"max_groups": 4, "max_work_queues": 8, "max_engines": 4, "numa_node": 0, "cmd_status": 0}


@pytest.fixture
def dsa(tmp_path):
    """Makes a device with one queue, and gives the environment in which a program has it."""

    def make(mode="shared", traits="", blocks=0, name="manx", size=8, max_transfer=40_000):
        queue = {"mode": mode, "state": "enabled", "type": "user", "name": name, "size": size}
        queue |= {"block_on_fault": blocks, "max_transfer_size": max_transfer, "group_id": 0}
        for folder, files in {"dsa0": DEVICE, "dsa0/wq0.0": queue}.items():
            (tmp_path / "sys/bus/dsa/devices" / folder).mkdir(parents=True, exist_ok=True)
            for file, value in files.items():
                (tmp_path / "sys/bus/dsa/devices" / folder / file).write_text(f"{value}\n")
        (tmp_path / "dev/dsa").mkdir(parents=True, exist_ok=True)
        (tmp_path / "dev/dsa/wq0.0").write_text(f"{mode} {blocks} {size} {max_transfer}")
        preload = str(PROGRAMS / "fake_dsa.so")
        return {"LD_PRELOAD": preload, "FAKE_DSA": str(tmp_path), "FAKE_DSA_TRAITS": traits}

    return make


@pytest.fixture
def dpdk(tmp_path):
    return {"RUNTIME_DIRECTORY": str(tmp_path)}


def shown(env, *flags):
    return json.loads(flow_command("show", "--json", *flags, env=env).stdout)["devices"]


@pytest.mark.parametrize("mode", ["shared", "dedicated"])
@pytest.mark.parametrize("way", ["write()", "portal"])
def test_dsa_gives_softwares_results_through_faults_errors_and_full_queues(dsa, mode, way):
    env = dsa(mode, f"faults errors busy {way}", size=3)
    [devices] = differential("backend=dsa", rounds=150, env=env)
    counts = devices["dsa"]
    assert (mode in counts["reason"], way in counts["reason"]) == (True, True)
    assert counts["done"] > 200
    assert min(counts[outcome] for outcome in ("full", "faults", "declined", "errors")) > 0


def test_a_queue_that_blocks_on_faults_is_asked_to(dsa):
    [devices] = differential("backend=dsa", env=dsa(traits="faults", blocks=1))
    assert (devices["dsa"]["faults"], devices["dsa"]["done"] > 100) == (0, True)


@pytest.mark.parametrize("way", ["write()", "portal"])
def test_a_child_opens_a_shared_queue_again_and_does_without_a_dedicated_one(dsa, way):
    child, parent = differential("backend=dsa", mode="fork", env=dsa("shared", way))
    assert parent["dsa"]["done"] > child["dsa"]["done"] > 0
    child, parent = differential("backend=dsa", mode="fork", env=dsa("dedicated", way))
    assert (child["dsa"]["tier"], "busy" in child["dsa"]["reason"]) == (None, True)


def test_a_device_is_not_trusted_with_what_it_gets_wrong(dsa):
    found = shown(dsa(traits="wrong-crc"))["dsa"]
    assert (list(found["from_bytes"]), "crc failed a trial" in found["reason"]) == (["copy"], True)


def test_a_device_is_chosen_by_stage_and_size(dsa, tmp_path):
    def done(trace, data, *flags):
        said = flow_command("run", trace, "--report", *flags, data=data, env=dsa()).stderr
        return json.loads(said)["devices"]["dsa"]["done"]

    by_size = ("--set", "offload_bytes=4K")
    assert [done("crc", TEXT[:size], *by_size) for size in (4095, 4096)] == [0, 1]
    # The emulation is slower than the CPU, so the measurement leaves it out.
    assert (done("crc", TEXT), done("gzip", TEXT, *by_size)) == (0, 0)
    (tmp_path / "a.flow").write_text("crc on=dsa\ncopy on=software\ncheck-crc on=dsa")
    assert done(tmp_path / "a.flow", b"short") == 2


def test_another_programs_dedicated_queue_is_used_only_by_name(dsa):
    env = dsa("dedicated", name="theirs")
    assert shown(env)["dsa"]["tier"] is None
    assert shown(env, "--set", "dsa_queue=theirs")["dsa"]["tier"] == "hardware"


@pytest.mark.full
def test_the_cpu_takes_over_from_a_device_that_hangs(dsa):
    [devices] = differential("backend=dsa", env=dsa(traits="hangs"))
    assert devices["dsa"]["reason"] == "it stopped answering"


@pytest.mark.parametrize(
    ("devices", "stages"),
    [
        ("dma_skeleton compress_isal crypto_openssl", "copy deflate gunzip encrypt decrypt"),
        ("compress_zlib crypto_aesni_gcm", "deflate inflate encrypt decrypt"),
    ],
)
def test_dpdk_gives_softwares_results(dpdk, devices, stages):
    arguments = EAL + "".join(f" --vdev={name}" for name in devices.split())
    child, parent = differential("backend=dpdk", arguments, rounds=80, mode="fork", env=dpdk)
    assert (list(parent["dpdk"]["from_bytes"]), parent["dpdk"]["errors"]) == (stages.split(), 0)
    assert (parent["dpdk"]["tier"], parent["dpdk"]["done"] > 500) == ("software", True)
    assert "fork" in child["dpdk"]["reason"]


def test_packets_from_a_dpdk_port_start_a_trace(dpdk, tmp_path):
    def captured(payload):
        ip = b"\x45" + bytes(8) + b"\x11" + bytes(10)
        udp = struct.pack(">HHHH", 1, 9, 8 + len(payload), 0)
        packet = bytes(12) + b"\x08\x00" + ip + udp + payload
        return struct.pack("<IIII", 0, 0, len(packet), len(packet)) + packet

    payloads = [b"[%d]" % number for number in range(3000)] + [b"{", b'"%s"' % (b"x" * 5000)]
    head = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)
    (tmp_path / "in.pcap").write_bytes(head + b"".join(map(captured, payloads)))
    (tmp_path / "a.flow").write_text("udp-read port=9\nparse json")
    port = f"{EAL} --vdev=net_pcap0,rx_pcap={tmp_path}/in.pcap"
    done = flow_command(
        "run", tmp_path / "a.flow", "--set", port, "--port", 0, "--count", len(payloads), env=dpdk
    )
    assert sorted(done.stdout.split()) == sorted(set(payloads) - {b"{"})
    missing = flow_command("run", "copy", "--set", EAL, "--port", 0, env=dpdk, check=False)
    assert b"port 0" in missing.stderr


@pytest.mark.skipif(
    not (ROOT / "build/lib/manxflow/iaa.so").exists(), reason="it needs `make QPL=`"
)
def test_qpl_gives_softwares_results_on_its_software_path():
    [devices] = differential("backend=iaa", "iaa=software", rounds=200)
    assert list(devices["iaa"]["from_bytes"]) == ["deflate", "gunzip"]
    assert (devices["iaa"]["done"] > 500, devices["iaa"]["declined"] > 0) == (True, True)
