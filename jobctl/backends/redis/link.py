"""One connection to one Redis server, and the one place where its errors are translated.

Commands are packed and replies parsed here, with hiredis: that is several times as fast as a
redis-py pipeline, and nothing is ever sent a second time. Importing redis-py would add a third to
jobctl's start-up, so it is loaded only to set up TLS.
"""

import re
import select
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any, cast

import hiredis

from jobctl.backends.redis.url import Endpoint
from jobctl.errors import JobctlError, StoreDown, StoreError, UsageError
from jobctl.redaction import redact

Word = bytes | str | int | float
Command = Sequence[Word]

_OLDEST = (6, 2)


class Denied(StoreError):
    """The user's ACL forbids a command or a key."""


def pack(command: Command) -> bytes:
    words: Any = tuple(command)
    return cast(bytes, hiredis.pack_command(words))


class _Refusal(Exception):
    """An error reply, as it stands among the other replies."""


class Batch:
    """Commands that have been sent, and their replies once they have been read."""

    def __init__(self, link: "Link", size: int, label: str) -> None:
        self.link, self.size, self.label = link, size, label
        self.replies: list[Any] = []
        self.failure: JobctlError | None = None
        self.reply_bytes = 0

    def result(self) -> list[Any]:
        """One reply per command. A read of a key that has another type gives None."""
        while not self.failure and len(self.replies) < self.size:
            self.link.receive()
        if self.failure:
            raise self.failure
        return self.replies


class Link:
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint, self._timeout = endpoint, timeout
        self._waiting: deque[Batch] = deque()
        self._refused = False
        self._reader = hiredis.Reader(replyError=self._refusal)
        try:
            self._socket = self._open()
        except (OSError, UnicodeError) as error:
            raise self._down(error) from None
        try:
            self._greet()
        except BaseException:
            self.close()
            raise

    def _open(self) -> socket.socket:
        at = self.endpoint
        if at.port is None:
            with socket.socket(socket.AF_UNIX) as local:
                local.settimeout(self._timeout)
                local.connect(at.host)
                return local.dup()
        if at.tls is not None:
            return self._open_tls(at.port, at.tls)
        remote = socket.create_connection((at.host, at.port), self._timeout)
        remote.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return remote

    def _open_tls(self, port: int, options: dict[str, Any]) -> socket.socket:
        import redis

        try:
            # It is kept, since it closes its socket when it goes.
            self._tls: Any = cast(Any, redis.SSLConnection)(
                host=self.endpoint.host,
                port=port,
                socket_timeout=self._timeout,
                socket_connect_timeout=self._timeout,
                redis_connect_func=lambda _: None,  # `_greet` does the handshake
                **options,
            )
            self._tls.connect()
        except redis.TimeoutError:
            raise TimeoutError from None
        except redis.RedisError as error:
            raise OSError(str(error)) from None
        return cast(socket.socket, self._tls._sock)

    def _greet(self) -> None:
        at = self.endpoint
        if at.password or at.username:
            self.call("AUTH", *([at.username] if at.username else []), at.password or "")
        # No ACL can deny HELLO, unlike INFO and ROLE.
        hello = self.call("HELLO", 2)
        facts = dict(zip(hello[::2], hello[1::2], strict=True))
        self.product = f"{facts[b'server'].decode().title()} {facts[b'version'].decode()}"
        self.version = tuple(map(int, re.findall(rb"\d+", facts[b"version"])))
        self.mode: str = facts[b"mode"].decode()
        self.is_replica = facts.get(b"role") == b"replica"
        if self.version < _OLDEST:
            raise StoreError(f"{at} is {self.product}. jobctl needs Redis 6.2 or later.")
        if at.database and self.mode == "cluster":
            raise UsageError(f"{at} is a Cluster, which has only database 0. End the URL in /0.")
        if at.database and self.mode != "sentinel":
            self.call("SELECT", at.database)

    def close(self) -> None:
        self._socket.close()

    def is_usable(self) -> bool:
        """False once either side has hung up, as a server does on an idle client."""
        if self._socket.fileno() < 0:
            return False
        return bool(self._waiting) or not select.select([self._socket], [], [], 0)[0]

    def call(self, *command: Word) -> Any:
        return self.send(pack(command), 1, str(command[0])).result()[0]

    def send(self, packed: bytes, size: int, label: str) -> Batch:
        """Send `size` commands. The server works on them until their result is asked for."""
        batch = Batch(self, size, label)
        self._waiting.append(batch)
        try:
            self._socket.sendall(packed)
        except BaseException as error:
            self._abandon(error)
        return batch

    def receive(self) -> None:
        """Read the replies of the oldest batch."""
        batch, reader = self._waiting[0], self._reader
        replies, parse = batch.replies, reader.gets
        self._refused = False
        try:
            for _ in range(batch.size):
                while (reply := parse()) is False:
                    if not (data := self._socket.recv(1 << 18)):
                        raise ConnectionError("the server closed the connection")
                    batch.reply_bytes += len(data)
                    reader.feed(data)
                replies.append(reply)
        except BaseException as error:
            return self._abandon(error)
        self._waiting.popleft()
        for position, reply in enumerate(replies if self._refused else ()):
            if isinstance(reply, _Refusal):
                replies[position] = None
                if batch.label == "EVAL" or not str(reply).startswith("WRONGTYPE"):
                    batch.failure = batch.failure or self._translate(str(reply), batch.label)
        return None

    def _refusal(self, message: str) -> _Refusal:
        self._refused = True
        return _Refusal(message)

    def _abandon(self, error: BaseException) -> None:
        """Replies can no longer be matched to commands, so the connection is of no more use."""
        self.close()
        while self._waiting:
            batch = self._waiting.popleft()
            batch.failure = self._down(error, changing=batch.label == "EVAL")
        if not isinstance(error, OSError | hiredis.ProtocolError):
            raise error

    def _down(self, error: BaseException, *, changing: bool = False) -> StoreDown:
        cause = str(error).rstrip(". ")
        if isinstance(error, TimeoutError):
            cause = f"no answer within {self._timeout:g} s (--timeout)"
        if changing:
            advice = "The last batch may have been applied. Run the command again to finish."
        elif "CERTIFICATE_VERIFY_FAILED" in cause:
            advice = "Use the name in its certificate. For a private CA, add ?ssl_ca_certs=FILE."
        elif "CERTIFICATE_REQUIRED" in cause:
            advice = "Add ssl_certfile=FILE and ssl_keyfile=FILE to the URL."
        else:
            advice = "Check the host and port, and whether it needs TLS (rediss://) or not."
        return StoreDown(redact(f"Cannot reach {self.endpoint}: {cause}. {advice}"))

    def _translate(self, message: str, label: str) -> JobctlError:
        at, code = self.endpoint, message.partition(" ")[0]
        # The server's own words for these can repeat the password.
        if label == "AUTH" or code in ("NOAUTH", "WRONGPASS"):
            where = "sentinel_password" if "Sentinel" in at.role else "the user and password"
            problem = "refused the login" if label == "AUTH" else "needs a password"
            if "without any password" in message:
                problem += ", since it has no password"
            return StoreDown(f"{_sentence(at)} {problem}. Check {where} in the URL.")
        if code == "NOPERM":
            if named := re.search(r"run the '([^']+)' command", message):
                what, grant = named[1].upper().replace("|", " "), f"+{named[1].lower()}"
            else:
                what, grant = f"{label} on a key", "the queue's keys (~PREFIX*)"
            return Denied(f"{_sentence(at)} denies this user {what}. Grant it {grant}.")
        if code in ("MOVED", "ASK", "TRYAGAIN"):
            return StoreError("The Cluster is moving keys between nodes. Try again afterwards.")
        if label == "HELLO" and "unknown command" in message:
            return StoreError(f"{_sentence(at)} has no HELLO. jobctl needs Redis 6.2 or later.")
        if label == "SELECT":
            return StoreError(f"{_sentence(at)} has no database {at.database}. Check the URL.")
        unavailable = code in ("LOADING", "BUSY", "MASTERDOWN", "CLUSTERDOWN") or label == "HELLO"
        reason = message.partition(" script: ")[0].partition(", with args")[0]
        kind = StoreDown if unavailable else StoreError
        return kind(redact(f"{_sentence(at)} refused {label}: {reason}"))


def _sentence(endpoint: Endpoint) -> str:
    text = str(endpoint)
    return text[0].upper() + text[1:]
