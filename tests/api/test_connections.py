"""TLS, and clients that are slow or stalled."""

import contextlib
import re
import signal
import socket
import ssl
import subprocess
import time

import pytest
from support import ECHO, at_once, eventually, manx

from manx_tools.node import OWN, basic

IMPATIENT = "[server]\nstall_seconds = 1\nidle_seconds = 2\n"
HEALTH = b"GET /healthz HTTP/1.1\r\n\r\n"


def certify(folder, name="tls"):
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    extensions = ("subjectAltName=IP:127.0.0.1", "basicConstraints=critical,CA:FALSE")
    command = [
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-nodes", "-subj", "/CN=node", "-keyout", key, "-out", certificate),
        *(word for extension in extensions for word in ("-addext", extension)),
    ]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


@pytest.fixture
def secure(start_node, tmp_path):
    certificate, key = certify(tmp_path)
    node = start_node(f'{IMPATIENT}tls_certificate = "{certificate}"\ntls_key = "{key}"')
    found = eventually(lambda: re.search(r"https://127.0.0.1:(\d+)", node.log.read_text()))
    node.secure_url, node.secure_port = found[0], int(found[1])
    return node


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=20)


def read_to_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            received += piece
    return received


def test_the_command_checks_the_certificate(secure, tmp_path):
    def listing(*flags):
        target = ("--apihost", secure.secure_url, "--auth", secure.key)
        return manx("action", "list", *target, *flags, check=False)

    secure.deploy("echo", ECHO)
    assert "certificate" in listing().stderr
    assert "/guest/echo" in listing("--cacert", tmp_path / "tls.crt").stdout
    assert "/guest/echo" in listing("--insecure").stdout
    assert "/guest/echo" in secure.cli("action", "list").stdout
    assert secure.cli("action", "get", "echo", "--url").stdout.startswith(secure.secure_url)
    with connect(secure.secure_port) as plain:
        plain.sendall(HEALTH)
        assert b"200" not in read_to_end(plain)


def test_a_reload_takes_a_renewed_certificate_and_survives_a_broken_one(secure, tmp_path):
    def served():
        return ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(address, timeout=20))

    address = ("127.0.0.1", secure.secure_port)
    renewed = ssl.PEM_cert_to_DER_cert(certify(tmp_path)[0].read_text())
    assert served() != renewed
    secure.process.send_signal(signal.SIGHUP)
    eventually(lambda: served() == renewed)
    (tmp_path / "tls.key").write_text("")
    secure.process.send_signal(signal.SIGHUP)
    eventually(lambda: "keeping the old configuration" in secure.log.read_text())
    assert served() == renewed


def test_functions_cannot_read_the_private_key(secure, tmp_path):
    (tmp_path / "tls.key").chmod(0o644)
    secure.deploy("read", "def main(args):\n    return [open(args['path']).read()]\n")
    assert b"BEGIN" in secure.invoke("read", {"path": str(tmp_path / "tls.crt")}).body
    assert b"BEGIN" not in secure.invoke("read", {"path": str(tmp_path / "tls.key")}).body


def test_unusable_tls_files_are_named(tmp_path):
    (certificate, key), (_, other) = certify(tmp_path), certify(tmp_path, "other")
    for pair, cause in [
        ((certificate, other), "does not go with"),
        ((key, key), "holds no unencrypted certificate"),
        ((certificate, tmp_path / "absent"), "No such file"),
    ]:
        flags = ("--listen", "127.0.0.1:0", "--tls-cert", pair[0], "--tls-key", pair[1])
        assert cause in manx("serve", "--data-dir", tmp_path / "data", *flags, check=False).stderr


def test_silent_dripping_and_idle_connections_are_closed(secure):
    def lifetime(case):
        port, opening, drip = case
        with connect(port) as connection:
            started = time.monotonic()
            connection.sendall(opening)
            with contextlib.suppress(ConnectionError):
                while drip and time.monotonic() < started + 20:
                    connection.sendall(drip)
                    time.sleep(0.1)
            read_to_end(connection)
            return time.monotonic() - started

    put = f"PUT {OWN}/actions/a HTTP/1.1\r\nAuthorization: {basic(secure.key)}\r\n"
    cases = [
        (secure.secure_port, b"", None),
        (secure.port, b"", None),
        (secure.port, b"GET / HTTP/1.1\r\nX-Slow: ", b"x"),
        (secure.port, f"{put}Content-Length: 9999\r\n\r\n".encode(), b" "),
        (secure.port, HEALTH, None),
    ]
    assert all(0.9 < seconds < 15 for seconds in at_once(lifetime, cases))


def test_a_client_that_does_not_read_is_dropped_and_a_slow_action_is_not(start_node):
    node = start_node(IMPATIENT)
    node.deploy("large", ECHO + "#" * 30_000_000)
    node.deploy("slow", "import time\ndef main(args):\n    time.sleep(3)\n    return {}\n")
    with connect(node.port) as connection:
        head = f"GET {OWN}/actions/large HTTP/1.1\r\nAuthorization: {basic(node.key)}\r\n\r\n"
        connection.sendall(head.encode())
        connection.recv(1)
        assert node.result("slow") == {}
        assert len(read_to_end(connection)) < 30_000_000
