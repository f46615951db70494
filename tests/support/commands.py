"""Run the `shardkeep` command, and read its tables."""

import os
import re
import subprocess
import sys

COMMAND = [sys.executable, "-m", "shardkeep"]


def command(*args, **environment):
    done = subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, env=os.environ | environment)
    assert "Traceback" not in done.stderr
    return done


def rows(text):
    return [re.split(r"\s{2,}", line.strip(" │├└")) for line in text.splitlines()]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
