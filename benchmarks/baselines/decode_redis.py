"""SYSTEM URL: streams every unfinished job through pydantic."""

import json
import sys

from payloads import verdicts
from redis_loops import read

jobs = read(*sys.argv[1:], payloads=True)
print(json.dumps(verdicts((name, version, payload) for name, version, _, payload in jobs)))
