"""RQ, on Redis. Its namespace is the key prefix, `rq` unless RQ_KEY_PREFIX sets another."""
