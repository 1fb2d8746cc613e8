import socket
from urllib.parse import urlsplit

from manx_tools.node import OWN, result_path
from support import eventually

TELL_URL = "import os\ndef main(args):\n    return {'url': os.environ['REDIS_URL']}\n"


def backed_by(url, more=""):
    return f'[storage]\nredis = "{url}"\n{more}'


def storage_url(node, key=None):
    """What a function of the key's namespace finds in REDIS_URL."""
    action = {"exec": {"kind": "python:3", "code": TELL_URL}}
    node.request("PUT", f"{OWN}/actions/tell-url?overwrite=true", action, key).expect(200)
    return node.request("POST", result_path("tell-url"), None, key).expect(200).json["url"]


def await_blocked(client, count=1):
    eventually(lambda: client.info("clients")["blocked_clients"] == count)


def encode(*words):
    words = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in words)


class Wire:
    """A connection that returns replies as the bytes that came."""

    def __init__(self, url, protocol=2, log_in=True):
        parts = urlsplit(url)
        self.token = parts.password
        self.socket = socket.create_connection((parts.hostname, parts.port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        if log_in:
            assert self.ask("AUTH", self.token) == b"+OK\r\n"
        if protocol == 3:
            assert self.ask("HELLO", 3).startswith(b"%")

    def send(self, *commands):
        self.socket.sendall(b"".join(encode(*command) for command in commands))

    def reply(self):
        """Empty once the server has closed the connection."""
        line = self.file.readline()
        kind = line[:1]
        if kind in (b"$", b"=", b"!") and int(line[1:]) >= 0:
            return line + self.file.read(int(line[1:]) + 2)
        if kind in (b"*", b"~", b">", b"%"):
            count = int(line[1:]) * (2 if kind == b"%" else 1)
            return line + b"".join(self.reply() for _ in range(count))
        return line

    def ask(self, *words):
        return self.pipeline(words)[0]

    def pipeline(self, *commands):
        self.send(*commands)
        return [self.reply() for _ in commands]

    def close(self):
        self.file.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
