"""Queues, limits, forks, workers, tenants and nonces, through the Python binding."""

import collections
import contextlib
import os
import random
import select

import pytest
from support.flow import KEY, TEXT, failure, open_flow, unseal

from manxflow import FlowError, Status

# It keeps the compressor's one thread busy while a test fills the queue behind it.
SLOW = bytes(random.Random(1).choices(b"abcdefgh", k=800_000))


def results(flow, count, queue=0):
    found = [flow.wait(queue, 60) for _ in range(count)]
    assert None not in found
    return found


def occupy_compressor(flow):
    slow = flow.define("slow", "zstd level=19")
    slow.submit(SLOW, "slow", priority=255)
    return slow


def test_priority_goes_first_and_then_the_earliest_deadline():
    with open_flow(inline_bytes=0, threads=1) as flow:
        occupy_compressor(flow)
        ranks = {"e": {}, "f": {}, "d": {"deadline": 90}, "c": {"deadline": 1e-6}}
        ranks |= {"b": {"priority": 1}, "a": {"priority": 2, "deadline": 99}}
        for name, rank in ranks.items():
            flow["gzip"].submit(b"", name, **rank)
        done = results(flow, 7)
    assert [result.context for result in done] == ["slow", *"abcdef"]
    assert [result.context for result in done if result.is_late] == ["c"]


def test_any_mix_of_priorities_comes_out_sorted_and_stable():
    priorities = random.Random(2).choices(range(6), k=300)
    with open_flow(inline_bytes=0, threads=1, queue=400) as flow:
        occupy_compressor(flow)
        for number, priority in enumerate(priorities):
            flow["gzip"].submit(b"", number, priority=priority)
        order = [result.context for result in results(flow, 301)[1:]]
    assert order == sorted(range(300), key=lambda number: -priorities[number])


def test_small_work_is_done_on_the_spot_and_large_work_by_an_engine():
    with open_flow() as flow:
        flow["crc"].submit(b"small")
        assert flow.wait(timeout=0).value[:5] == b"small"
        flow["gzip"].submit(TEXT * 9)
        results(flow, 1)
        engines = flow.report()["engines"]
    assert {name: it["queued"] for name, it in engines.items() if it["threads"]} == {
        "compressor": 1
    }


def test_work_under_way_overflows_and_a_full_engine_leaves_work_to_the_sender():
    with open_flow(inline_bytes=0, threads=1, queue=4, overflow=3) as flow:
        occupy_compressor(flow)
        chained = flow.define("chained", "crc", "deflate", "inflate", "check-crc")
        for number in range(4):
            flow["deflate"].submit(b"", None)
            chained.submit(b"%d" % number, number)
        for number in range(4, 12):
            chained.submit(b"%d" % number, number)
        done = [result for result in results(flow, 17) if isinstance(result.context, int)]
        compressor = flow.report()["engines"]["compressor"]
    assert sorted(int(result.value) for result in done) == list(range(12))
    assert compressor["overflowed"] > 0
    assert compressor["full"] > 0


def test_a_tenant_at_its_limit_is_refused_alone():
    with open_flow(tenant_limit=2) as flow:
        flow.set_limit(3, tenant=1)
        accepted = collections.Counter()
        for tenant in [0, 1] * 5:
            with contextlib.suppress(FlowError):
                flow["copy"].submit(b"", tenant=tenant)
                accepted[tenant] += 1
        assert accepted == {0: 2, 1: 3}
        assert failure(flow["copy"], b"").status == Status.BUSY
        results(flow, 1)
        assert flow["copy"].run(b"room") == b"room"


def test_a_tenants_key_is_its_own_and_can_be_replaced():
    with open_flow() as flow:
        for own in (bytes(16), bytes(32)):
            flow.set_key(own, tenant=5)
            for tenant, key in [(5, own), (6, KEY)] * 2:
                assert unseal(flow["encrypt"].run(b"text", tenant=tenant), key) == b"text"
        assert failure(flow["decrypt"], flow["encrypt"].run(b"", tenant=5)).status == Status.CORRUPT
        with pytest.raises(FlowError, match="16 or 32"):
            flow.set_key(b"short")


def test_a_bad_request_fails_alone():
    with open_flow(inline_bytes=0, max_bytes="1M") as flow:
        good, bomb = flow["gzip"].run(TEXT), flow["gzip"].run(bytes(1 << 20)) * 9
        kinds = {Status.OK: good, Status.TOO_LARGE: bomb, Status.CORRUPT: good[:-9]}
        for status, data in list(kinds.items()) * 10:
            flow["gunzip"].submit(data, status)
        for result in results(flow, 30):
            assert (result.error.status if result.error else Status.OK) == result.context
            assert result.value == (b"" if result.error else TEXT)
        assert failure(flow["gunzip"], good, max_bytes=999).status == Status.TOO_LARGE


@pytest.mark.parametrize("inline_bytes", [0, "1G"])
def test_a_fork_has_its_own_copy_and_fails_its_request_unless_it_is_detached(inline_bytes):
    with open_flow(inline_bytes=inline_bytes) as flow:
        joined = flow.define("joined", "fork", "gunzip", "end", "base64")
        detached = flow.define("detached", "fork detached", "gunzip", "end", "base64")
        packed = flow["gzip"].run(TEXT)
        assert flow["unbase64"].run(joined.run(packed)) == packed
        joined.submit(b"plain text")
        assert "step 2, `gunzip`" in str(flow.wait().error)
        assert detached.run(b"plain text") == b"cGxhaW4gdGV4dA=="
        while not flow.report()["failed_forks"]:
            assert flow.wait(timeout=0.01) is None


def test_balancing_fills_the_emptiest_queue_or_keeps_a_key_to_one():
    with open_flow(workers=4) as flow:
        drain = lambda queue: list(iter(lambda: flow.wait(queue, 0), None))  # noqa: E731
        for _ in range(6):
            flow["copy"].submit(b"", queue=2)
        spread = flow.define("spread", "balance")
        for _ in range(18):
            spread.submit(b"")
        assert [len(drain(queue)) for queue in range(4)] == [6] * 4
        sticky = flow.define("sticky", "balance by=user")
        for user in list(range(100)) * 2:
            sticky.submit({"user": user})
        users = [{result.value["user"] for result in drain(queue)} for queue in range(4)]
    assert sum(map(len, users)) == 100
    assert min(map(len, users)) > 10


def test_a_queues_descriptor_is_readable_while_it_has_results():
    with open_flow() as flow:
        is_readable = lambda: bool(select.select([flow], [], [], 0)[0])  # noqa: E731
        seen = [is_readable()]
        flow["copy"].submit(b"1")
        flow["copy"].submit(b"2")
        for _ in range(2):
            seen.append(is_readable())
            flow.wait()
        assert [*seen, is_readable()] == [False, True, True, False]


def test_no_nonce_comes_twice_from_threads_flows_or_children():
    def nonces(flow):
        for _ in range(500):
            flow["encrypt"].submit(b"")
        return b"".join(result.value[:12] for result in results(flow, 500))

    with open_flow(inline_bytes=0) as flow, open_flow() as other:
        seen = nonces(flow) + nonces(other)
        for _ in range(2):
            reading, writing = os.pipe()
            if not (child := os.fork()):
                try:
                    os.write(writing, nonces(flow))
                finally:
                    os._exit(0)
            os.close(writing)
            with open(reading, "rb") as pipe:
                seen += pipe.read()
            os.waitpid(child, 0)
        seen += nonces(flow)
    assert len({seen[at : at + 12] for at in range(0, len(seen), 12)}) == 2500


def test_a_file_is_stored_whole_or_not_at_all(tmp_path):
    (tmp_path / "a.flow").write_text("trace first\ncopy\ntrace second\nlink third")
    with open_flow() as flow:
        with pytest.raises(FlowError, match="no trace named third"):
            flow.load(tmp_path / "a.flow")
        assert "first" not in flow.names()
        flow.define("third", "base64")
        assert (flow.load(tmp_path / "a.flow").name, flow["second"].run(b"a")) == ("first", b"YQ==")
        with pytest.raises(FlowError, match="already"):
            flow.define("third", "copy")
        assert flow.define("gzip", "copy").run(b"a") == flow["gzip"].run(b"a") == b"a"
