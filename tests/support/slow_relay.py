"""A relay that can watch, hold back or cut what passes, as a network can."""

import contextlib
import socket
import threading
import time

NOTICE = b">2\r\n$10\r\ninvalidate\r\n"
# It names no keys.
NO_NOTICE = b">3\r\n$3\r\nnot\r\n*0\r\n"


class Relay(contextlib.ExitStack):
    def __init__(self, port):
        super().__init__()
        self._target, self._listener = (
            port,
            self.enter_context(socket.create_server(("127.0.0.1", 0))),
        )
        self.port = self._listener.getsockname()[1]
        # A request that has these bytes waits for `released`.
        self.held, self.released = None, threading.Event()
        self.drops_notices = False
        # All that has passed is added to this, if it is a bytearray.
        self.heard = None
        self._sockets = []
        self.callback(self.released.set)
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, older_than):
        """Ends the connections that began more than so many seconds ago."""
        limit = time.monotonic() - older_than
        for end in [end for began, end in self._sockets if began < limit]:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self.enter_context(self._listener.accept()[0])
                server = self.enter_context(socket.create_connection(("127.0.0.1", self._target)))
                self._sockets += [(time.monotonic(), end) for end in (client, server)]
                for ends in [(client, server), (server, client)]:
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if self.heard is not None:
                    self.heard += data
                if self.held and self.held in data:
                    self.released.wait()
                sink.sendall(data.replace(NOTICE, NO_NOTICE) if self.drops_notices else data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
