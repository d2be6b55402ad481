"""Everything in a Redis database, for comparing before and after."""

READS = {
    b"string": lambda pipe, key: pipe.get(key),
    b"hash": lambda pipe, key: pipe.hgetall(key),
    b"list": lambda pipe, key: pipe.lrange(key, 0, -1),
    b"set": lambda pipe, key: pipe.smembers(key),
    b"zset": lambda pipe, key: pipe.zrange(key, 0, -1, withscores=True),
    b"stream": lambda pipe, key: pipe.xrange(key),
}


def snapshot(client):
    """{key: (value, expiry in Unix milliseconds or -1)}"""
    keys = sorted(set(client.scan_iter(count=1000)))
    pipe = client.pipeline(transaction=False)
    for key in keys:
        pipe.type(key)
    # A live worker's leases come and go.
    kinds = {key: kind for key, kind in zip(keys, pipe.execute(), strict=True) if kind != b"none"}
    for key, kind in kinds.items():
        READS[kind](pipe, key)
        pipe.pexpiretime(key)
    replies = pipe.execute()
    return dict(zip(kinds, zip(replies[::2], replies[1::2], strict=True), strict=True))


def without_receipts(store):
    """A snapshot, less the receipts that discard and restore leave."""
    return {key: value for key, value in store.items() if "jobctl:receipt:" not in str(key)}


def add_other_keys(client, count):
    """An application's cache, beside the queue."""
    fill = "for n = tonumber(ARGV[1]), tonumber(ARGV[2]) do redis.call('SET', 'cache:' .. n, n) end"
    for start in range(0, count, 50_000):
        client.eval(fill, 0, start + 1, min(count, start + 50_000))
