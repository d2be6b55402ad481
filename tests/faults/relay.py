"""A loopback relay that passes a commit on to the store, and cuts the line before the reply."""

import re
import select
import socket
import threading
from contextlib import suppress

_WRITE = re.compile(rb"READ COMMITTED|\r\nEVAL\r\n")
_COMMIT = re.compile(rb"COMMIT\0|\r\nEVAL\r\n")


class Relay:
    def __init__(self, port, commits_before_cut):
        self.cut = False
        self._target = ("127.0.0.1", port)
        self._left = commits_before_cut
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def _serve(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=[client], daemon=True).start()

    def _carry(self, client):
        writing = doomed = False
        with client, socket.create_connection(self._target) as store, suppress(OSError):
            while True:
                source = select.select([client, store], [], [])[0][0]
                data = source.recv(1 << 20)
                if not data or (source is store and doomed):
                    self.cut |= doomed
                    return
                if source is client:
                    writing |= bool(_WRITE.search(data))
                    if writing and _COMMIT.search(data):
                        writing, doomed = False, self._left == 0
                        self._left -= 1
                (store if source is client else client).sendall(data)
