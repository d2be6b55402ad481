"""A loopback relay to a test's own server, which delays what passes and counts round trips."""

import asyncio
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit


class SlowLink:
    """Give jobctl its `url`. `latency` is in seconds, each way. Use it as a context manager.

    A request begins a round trip if a reply to the last one has been delivered. So a pipeline is
    one, however many packets it takes.
    """

    def __init__(self, url, latency=0.001):
        self._address, self._latency = urlsplit(url), latency
        self.round_trips = 0
        self.requests = bytearray()

    def __enter__(self):
        listening = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listening)])
        self._thread.start()
        listening.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._over.set)
        self._thread.join()

    async def _serve(self, listening):
        self._loop, self._over = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        port = server.sockets[0].getsockname()[1]
        self.url = self._address.geturl().replace(f":{self._address.port}/", f":{port}/")
        listening.set()
        await self._over.wait()
        server.close()

    async def _connect(self, from_client, to_client):
        asked = forwarded = answered = 0  # the round trip that each stage has got to

        def number_request(data):
            nonlocal asked
            self.requests += data
            self.round_trips += asked == answered
            asked = answered + 1
            return asked

        def forward(trip):
            nonlocal forwarded
            forwarded = trip

        def answer(trip):
            nonlocal answered
            answered = trip

        from_store, to_store = await asyncio.open_connection("127.0.0.1", self._address.port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(
                self._carry(from_client, to_store, number_request, forward),
                self._carry(from_store, to_client, lambda _: forwarded, answer),
            )

    async def _carry(self, source, target, number, on_delivery):
        under_way = asyncio.Queue()

        async def take():
            with suppress(OSError):
                while data := await source.read(1 << 22):
                    under_way.put_nowait((time.monotonic() + self._latency, number(data), data))
            under_way.put_nowait(None)

        async def deliver():
            try:
                while (parcel := await under_way.get()) and not target.is_closing():
                    due, trip, data = parcel
                    await asyncio.sleep(due - time.monotonic())
                    on_delivery(trip)
                    target.write(data)
            finally:
                target.close()

        await asyncio.gather(take(), deliver())
