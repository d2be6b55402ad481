"""Entries leave the middle of a long list, and the others stay in order."""

from contextlib import closing

import pytest
import redis

from jobctl.backends.address import parse_address
from jobctl.backends.redis import RedisServer, Write, list_removal
from jobctl.backends.redis.writes import write
from jobctl.model import SkipReason


@pytest.mark.parametrize("popped", [0, 9500])
def test_entries_are_taken_out_in_few_calls_while_workers_pop(redis_url, monkeypatch, popped):
    client, members = redis.Redis.from_url(redis_url), [b"%d" % n for n in range(25_000)]
    client.rpush("line", *members)
    doomed, locate = [*members[9498:23_000:9], b"absent"], list_removal.locate
    writes = {
        each.decode(): Write([list_removal.TAKE_OUT], [("SADD", "taken", each)], (b"line", each))
        for each in reversed(doomed)
    }

    def locate_and_pop(*given):
        positions = locate(*given)
        client.ltrim("line", popped, -1)
        return positions

    monkeypatch.setattr(list_removal, "locate", locate_and_pop)
    with closing(RedisServer(parse_address(redis_url), 30)) as server:
        skips = write(server, b"line", writes)
        assert server.scripts_run < len(doomed) / 100

    taken = set(doomed) & set(members[popped:])
    assert skips == {each.decode(): SkipReason.CHANGED for each in set(doomed) - taken}
    assert client.smembers("taken") == taken
    assert client.lrange("line", 0, -1) == [m for m in members[popped:] if m not in taken]
    client.close()
