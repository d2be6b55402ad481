"""SYSTEM URL: jobs by name, version and state, with a bare pipelined loop."""

import json
import sys
from collections import Counter

from redis_loops import read

counts = Counter(job[:3] for job in read(*sys.argv[1:], payloads=False))
print(json.dumps([[*key, count] for key, count in counts.items()]))
