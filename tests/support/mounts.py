"""Real FUSE mounts of a test's prefix in the bucket of `object_store.py`."""

import contextlib
import os
import shutil
import subprocess
import time

import pytest
from object_store import BUCKET, KEY, SECRET

KINDS = ("s3fs", "rclone", "rclone-writes")


def _command(kind, s3, point, cache):
    if kind == "s3fs":
        options = f"url={s3.proxy.endpoint},use_path_request_style,endpoint=us-east-1,tmpdir={cache}"
        return ["s3fs", f"{BUCKET}:/{s3.prefix}", point, "-f", "-o", options]
    command = ["rclone", "mount", f":s3:{BUCKET}/{s3.prefix}", point, f"--cache-dir={cache}", f"--config={os.devnull}"]
    command += ["--s3-provider=Other", f"--s3-endpoint={s3.proxy.endpoint}", "--s3-region=us-east-1"]
    command += [f"--s3-access-key-id={KEY}", f"--s3-secret-access-key={SECRET}"]
    return command + ["--vfs-cache-mode=writes"] * (kind == "rclone-writes")


@contextlib.contextmanager
def mounted(kind, s3, folder):
    """Give the mount point, which is in `folder`. The daemon is killed at the end, and uploads nothing more."""
    program = kind.partition("-")[0]
    if not (shutil.which(program) and shutil.which("fusermount") and os.access("/dev/fuse", os.R_OK | os.W_OK)):
        pytest.skip(f"needs FUSE and {program}: apt-get install fuse3 {program}")
    point, cache, log = folder / "mount", folder / "cache", folder / "log"
    point.mkdir(parents=True)
    cache.mkdir()
    if kind == "s3fs":
        s3.put("", b"")  # it mounts only a prefix that exists
    # With the keys given, and nothing else in its environment, neither program looks for other credentials.
    settings = {"PATH": os.environ["PATH"], "HOME": str(cache), "AWSACCESSKEYID": KEY, "AWSSECRETACCESSKEY": SECRET}
    with log.open("wb") as output:
        daemon = subprocess.Popen(_command(kind, s3, point, cache), env=settings, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while not os.path.ismount(point):
            assert daemon.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.02)
        yield point
    finally:
        daemon.kill()
        daemon.wait()
        subprocess.run(["fusermount", "-u", "-z", point], capture_output=True, timeout=60)
    assert str(point) not in open("/proc/self/mounts").read()  # noqa: SIM115
