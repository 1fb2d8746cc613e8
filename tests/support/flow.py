"""The other ends of traces, built on ordinary libraries."""

import json
import os
import socket
import struct
import subprocess
import threading

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from manx_tools.node import MANX, ROOT
from manxflow import Flow, FlowError

KEY = bytes(range(32))
PROGRAMS = ROOT / "build/flow"
REFUSAL = 0xFFFFFFFF
TEXT = b"".join(b"line %d of a text that compresses\n" % number for number in range(9000))
SCHEMA = """
syntax = "proto3";
package shop;
enum Colour { NONE = 0; RED = 1; DARK = -2; }
message Order {
  message Line { string name = 1; repeated sint32 sizes = 2; Order gift = 3; }
  int32 small = 1; int64 large = 2; uint32 count = 3; uint64 total = 4; sint64 change = 5;
  fixed32 code = 6; sfixed64 offset = 7; float weight = 8; double price = 9; bool is_paid = 10;
  string customer_name = 11; bytes signature = 12; Colour colour = 13; repeated Line lines = 14;
  repeated double prices = 15; repeated uint64 loose = 16 [packed = false];
  map<string, int32> stock = 17; map<int64, Line> by_number = 18; optional int32 rating = 19;
  oneof payment { string card = 20; Line voucher = 21; }
  repeated string notes = 536870911;
}
"""


def flow_command(*arguments, data=b"", check=True, **options):
    command = [MANX, "flow", *map(str, arguments)]
    done = subprocess.run(command, input=data, capture_output=True, timeout=120, **options)
    assert done.returncode == 0 or not check, done.stderr
    return done


def through(trace, data, *flags):
    return flow_command("run", trace, *flags, data=data).stdout


def complaint(*arguments, data=b""):
    done = flow_command(*arguments, data=data, check=False)
    assert (done.returncode, done.stdout) == (1, b""), done.stderr
    return done.stderr.decode()


def open_flow(**settings):
    flow = Flow(**{"devices": "none", **settings})
    flow.set_key(KEY)
    return flow


def failure(trace, value, **options):
    with pytest.raises(FlowError) as caught:
        trace.run(value, **options)
    return caught.value


def seal(plain, key=KEY):
    nonce = os.urandom(12)
    return nonce + AESGCM(key).encrypt(nonce, plain, None)


def unseal(sealed, key=KEY):
    return AESGCM(key).decrypt(sealed[:12], sealed[12:], None)


def compile_schema(source, output):
    command = ["protoc", "--include_imports", f"-I{source.parent}", f"-o{output}", source]
    subprocess.run(command, check=True)
    return output


def message_class(descriptors, name):
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors.read_bytes()).file:
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def order_schema(folder):
    (folder / "shop.proto").write_text(SCHEMA)
    return compile_schema(folder / "shop.proto", folder / "shop.pb")


def rpc(kind, call, payload, method=b""):
    return struct.pack(">BBHI", 1, kind, len(method), call) + method + payload


def read_rpc(frame):
    """Its kind, call, method and payload."""
    _, kind, size, call = struct.unpack(">BBHI", frame[:8])
    return kind, call, frame[8 : 8 + size], frame[8 + size :]


def skip_without_io_uring():
    with open_flow() as flow, socket.socket() as unused:
        try:
            flow.connect("probe", unused)
        except FlowError as error:
            pytest.skip(str(error))


class End:
    """One end of a connection, with tagged frames or else with lengths alone."""

    def __init__(self, connection, is_tagged=True):
        connection.settimeout(20)
        self.socket, self.head = connection, struct.Struct(">II" if is_tagged else ">I")
        self.file = connection.makefile("rb")

    def frame(self, data, tag=0):
        return self.head.pack(*(len(data), tag)[: self.head.size // 4]) + data

    def send(self, data, tag=0):
        self.socket.sendall(self.frame(data, tag))

    def receive(self):
        """The data, which is None for a refusal, and the tag."""
        head = self.file.read(self.head.size)
        if not head:
            raise EOFError
        size, tag, *_ = (*self.head.unpack(head), 0)
        return None if size == REFUSAL else self.file.read(size), tag

    def answer_with(self, answer):
        def serve():
            try:
                while True:
                    data, tag = self.receive()
                    self.send(answer(data), tag)
            except (EOFError, OSError, ValueError):
                self.close()

        threading.Thread(target=serve, daemon=True).start()

    def close(self):
        self.file.close()
        self.socket.close()


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        one = socket.create_connection(listener.getsockname())
        return one, listener.accept()[0]


def differential(*settings, rounds=40, largest=300_000, mode="once", env=()):
    """The devices' counts, from each process."""
    command = [PROGRAMS / "differential", "1", str(rounds), str(largest), mode, *settings]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **dict(env)})
    assert done.returncode == 0, done.stderr
    return [json.loads(line)["devices"] for line in done.stdout.splitlines()]
