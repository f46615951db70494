"""`python bench_job.py SETTINGS RESULTS`: one process of a benchmark, as a launcher starts it."""

import sys
from pathlib import Path

import msgspec

from shardkeep._bench.run import run
from shardkeep._bench.settings import Settings
from shardkeep._errors import CheckpointError

try:
    results = run(msgspec.json.decode(sys.argv[1], type=Settings), lambda line: print(line, flush=True))
except CheckpointError as error:
    sys.exit(f"Error: {error}")
if results:
    with Path(sys.argv[2]).open("xb") as file:  # only one rank reports
        file.write(msgspec.json.encode(results))
