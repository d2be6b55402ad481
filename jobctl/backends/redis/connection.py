"""One connection to one Redis server, and the one place where its errors are translated.

It is redis-py's `Connection` without the client around it, which would send a command again
after a lost reply.
"""

import marshal
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import redis
from redis import exceptions

from jobctl.backends.redis.url import Endpoint
from jobctl.common.redaction import redact
from jobctl.errors import JobctlError, StoreDown, StoreError, UsageError

Word = bytes | str | int | float
Command = Sequence[Word]

_OLDEST = (6, 2)
# Releases that know RESP3 have to be told not to speak it.
_RESP2 = {"protocol": 2} if redis.VERSION >= (5,) else {}
_RESHARDING = (exceptions.AskError, exceptions.TryAgainError)
_UNAVAILABLE = ("BUSY", "MASTERDOWN", "CLUSTERDOWN")
_UNTRUSTED_CERTIFICATE = (
    "Use the name in its certificate. For a private CA, add ?ssl_ca_certs=FILE to the URL. For a "
    "self-signed certificate, as on Heroku, add ?ssl_cert_reqs=none, which encrypts but does not "
    "verify the server. After another option, write & for ?."
)


class Denied(StoreError):
    """The user's ACL forbids a command or a key."""


@dataclass
class SentCommands:
    """Commands that have been sent, and their replies once they have been read."""

    link: "Connection"
    size: int
    label: str
    # Once the replies weigh more than this, the rest are dropped as they arrive.
    most_bytes: int | None = None
    weight: int = 0
    replies: list[Any] = field(default_factory=list)
    failure: JobctlError | None = None
    is_read: bool = False

    def result(self) -> list[Any]:
        """Wait for the replies and return them. A read of a key of another type gives None."""
        while not (self.is_read or self.failure):
            self.link.receive()
        if self.failure:
            raise self.failure
        return self.replies


class Connection:
    """A logged-in connection, on which several batches of commands may be in flight."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint, self._timeout = endpoint, timeout
        self._waiting: deque[SentCommands] = deque()
        self._connection = _connection(endpoint, timeout)
        self._is_open = True
        try:
            self._handshake()
        except BaseException:
            self.close()
            raise

    def _handshake(self) -> None:
        """Connect, learn the server's version and role, and select the database."""
        at = self.endpoint
        try:
            self._connection.connect()
        except exceptions.ResponseError:  # AUTH is all that it has to send
            raise self._refused_login() from None
        except (redis.RedisError, OSError, UnicodeError) as error:
            raise self._down(error) from None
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
        self._is_open = False
        self._connection.disconnect()

    def is_usable(self) -> bool:
        """Return False once either side has hung up, as a server does on an idle client."""
        try:
            return self._is_open and (bool(self._waiting) or not self._connection.can_read())
        except redis.RedisError:
            return False

    def pack(self, command: Command) -> bytes:
        """Encode a command in the Redis protocol."""
        # redis-py's own packing would take a third of a requeue's time.
        words = [word if isinstance(word, bytes) else str(word).encode() for word in command]
        return b"*%d\r\n" % len(words) + b"".join([b"$%d\r\n%b\r\n" % (len(w), w) for w in words])

    def call(self, *command: Word) -> Any:
        return self.send([self.pack(command)], str(command[0])).result()[0]

    def send(
        self, packed: Sequence[bytes], label: str, most_bytes: int | None = None
    ) -> SentCommands:
        """Send packed commands without waiting for the replies. `label` names them in errors."""
        batch = SentCommands(self, len(packed), label, most_bytes)
        self._waiting.append(batch)
        try:
            if not self._is_open:  # redis-py would connect again, to database 0
                raise redis.ConnectionError("the connection was lost")
            self._connection.send_packed_command([b"".join(packed)], check_health=False)
        except BaseException as error:
            self._abandon(error)
        return batch

    def receive(self) -> None:
        """Read the replies of the oldest batch."""
        batch, read = self._waiting[0], self._connection.read_response
        for _ in range(batch.size):
            try:
                reply = read()
            except exceptions.ResponseError as error:
                reply = None
                if batch.label == "EVAL" or not str(error).startswith("WRONGTYPE"):
                    batch.failure = batch.failure or self._translate(error, batch.label)
            except BaseException as error:
                return self._abandon(error)
            if batch.most_bytes is None:
                batch.replies.append(reply)
            elif batch.weight <= batch.most_bytes:
                batch.replies.append(reply)
                batch.weight += len(marshal.dumps(reply, 2))  # the quickest way to weigh it
        self._waiting.popleft().is_read = True
        return None

    def _abandon(self, error: BaseException) -> None:
        """Close the connection and fail every batch, as replies no longer match commands."""
        self.close()
        while self._waiting:
            batch = self._waiting.popleft()
            batch.failure = self._down(error, changing=batch.label == "EVAL")
        if not isinstance(error, redis.RedisError | OSError):
            raise error

    def _refused_login(self) -> StoreDown:
        # The server's own words can repeat the password.
        at = self.endpoint
        where = "sentinel_password" if "Sentinel" in at.role else "the user and password"
        if at.username and not at.password and "Sentinel" not in at.role:
            return StoreDown(
                f"{_sentence(at)} refused the login. The URL has a user and no password. "
                "If the text before the @ is the password, put a colon before it (:PASSWORD@host)."
            )
        problem = "refused the login" if at.password or at.username else "needs a password"
        return StoreDown(f"{_sentence(at)} {problem}. Check {where} in the URL.")

    def _down(self, error: BaseException, *, changing: bool = False) -> StoreDown:
        """Return the error for a lost connection. `changing` means that a write was in flight."""
        if isinstance(error, redis.AuthenticationError):
            return self._refused_login()
        cause = str(error).rstrip(". ")
        if isinstance(error, redis.TimeoutError):
            cause = f"no answer within {self._timeout:g} s (--timeout)"
        if changing:
            advice = "The last batch may have been applied. Run the command again to finish."
        elif isinstance(error, redis.BusyLoadingError):
            advice = "Try again once it has."
        elif "CERTIFICATE_VERIFY_FAILED" in cause:
            advice = _UNTRUSTED_CERTIFICATE
        elif "CERTIFICATE_REQUIRED" in cause:
            advice = "Add ssl_certfile=FILE and ssl_keyfile=FILE to the URL."
        else:
            advice = "Check the host and port, and whether it needs TLS (rediss://) or not."
        return StoreDown(redact(f"Cannot reach {self.endpoint}: {cause}. {advice}"))

    def _translate(self, error: exceptions.ResponseError, label: str) -> JobctlError:
        """Return jobctl's error for an error reply of the server."""
        at, message = _sentence(self.endpoint), str(error)
        if isinstance(error, exceptions.NoPermissionError) or message.startswith("NOPERM"):
            if named := re.search(r"run the '([^']+)' command", message):
                what, grant = named[1].upper().replace("|", " "), f"+{named[1].lower()}"
            else:
                what, grant = f"{label} on a key", "the queue's keys (~PREFIX*)"
            return Denied(f"{at} denies this user {what}. Grant it {grant}.")
        if isinstance(error, _RESHARDING) or message.startswith(("MOVED", "ASK", "TRYAGAIN")):
            return StoreError("The Cluster is moving keys between nodes. Try again afterwards.")
        if label == "HELLO" and "unknown command" in message:
            return StoreError(f"{at} has no HELLO. jobctl needs Redis 6.2 or later.")
        if label == "SELECT":
            return StoreError(f"{at} has no database {self.endpoint.database}. Check the URL.")
        is_down = isinstance(error, exceptions.ClusterDownError) or message.startswith(_UNAVAILABLE)
        reason = message.partition(" script: ")[0].partition(", with args")[0]
        kind = StoreDown if is_down or label == "HELLO" else StoreError
        return kind(redact(f"{at} refused {label}: {reason}"))


def _connection(at: Endpoint, timeout: float) -> Any:
    settings: dict[str, Any] = {
        "username": at.username,
        "password": at.password or ("" if at.username else None),
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        **_RESP2,
    }
    kinds: Any = redis
    if at.port is None:
        return kinds.UnixDomainSocketConnection(path=at.host, **settings)
    kind = kinds.Connection if at.tls is None else kinds.SSLConnection
    return kind(host=at.host, port=at.port, **settings, **(at.tls or {}))


def _sentence(endpoint: Endpoint) -> str:
    """Return the endpoint's description with a capital, to start a sentence."""
    text = str(endpoint)
    return text[0].upper() + text[1:]
