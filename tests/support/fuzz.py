"""Fuzz the parsers of pickles, archives, manifests and headers. Any error but a `CheckpointError` is a fault.

    pip install atheris
    PYTHONPATH=tests/support python tests/support/fuzz.py SECONDS [TARGET ...]

That gives each target some seconds of coverage-guided fuzzing, with 10 s and 2 GiB for an input. An input that fails is
left in `build/fuzz`. `tests/formats/test_fuzz.py` runs the same targets on seeded mutations.
"""

import argparse
import collections
import contextlib
import logging
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import torch
import xxhash
from folders import ROOT, TESTS

_MOST_READ = 1 << 20


def _state():
    from subclasses import Packed

    base = torch.arange(12.0).view(3, 4)
    values = [1.5, 2**70, "é", b"x", {1}, (None, True), range(3), np.arange(3), argparse.Namespace(a=1), Path("a")]
    tensors = {"w": base, "t": base.t(), "p": torch.nn.Parameter(base.half()), "coo": base.to_sparse()}
    return tensors | {"csr": base.to_sparse_csr(), "q": Packed.of(2, 0), "v": collections.OrderedDict(v=values)}


def _torch_file(folder, **options):
    torch.save(_state(), folder / "saved.pt", **options)
    return folder / "saved.pt"


def _dcp(folder):
    import torch.distributed.checkpoint as dcp

    dcp.save({"model": {"w": torch.ones(2, 3)}, "list": [{"a": 1}, torch.ones(())]}, checkpoint_id=folder, no_dist=True)
    return folder


def _safetensors(folder):
    from safetensors.torch import save_file

    save_file(
        {"a": torch.ones(2, 3), "b": torch.ones(0).half(), "c": torch.ones(()).char()}, folder / "model.safetensors"
    )
    return folder


def _copy(source, folder):
    return shutil.copytree(TESTS / source, folder, dirs_exist_ok=True)


def _whole(path, file=None):
    """A target is a checkpoint's path, the bytes to mutate, and the function that puts other bytes in their place."""
    file = next(path.glob(file)) if file else path
    return path, file.read_bytes(), file.write_bytes


def _pickle_in(path, file=None):
    """The archive is made again around the pickle, so that its sizes and CRC-32s hold."""
    file = next(path.glob(file)) if file else path
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    name = next(name for name in records if name.endswith("data.pkl"))

    def put(data):
        with zipfile.ZipFile(file, "w") as archive:
            for each, contents in (records | {name: data}).items():
                archive.writestr(each, contents)

    return path, records[name], put


def _manifest(path):
    _, data, write = _whole(path, "shardkeep-*.json")
    return path, data[:-32], lambda body: write(body + b',"checksum":"%s"}\n' % xxhash.xxh3_64_hexdigest(body).encode())


_ZERO = "fixtures/deepspeed/zero{}/global_step3".format
TARGETS = {
    "pickle": lambda folder: _pickle_in(_torch_file(folder)),
    "archive": lambda folder: _whole(_torch_file(folder)),
    "legacy": lambda folder: _whole(_torch_file(folder, _use_new_zipfile_serialization=False)),
    "dcp": lambda folder: _whole(_dcp(folder), ".metadata"),
    "header": lambda folder: _whole(_safetensors(folder), "model.safetensors"),
    "manifest": lambda folder: _manifest(_copy("golden/v1", folder)),
    "composites": lambda folder: _manifest(_copy("golden/v1-composites", folder)),
    "zero-model": lambda folder: _pickle_in(_copy(_ZERO(3), folder), "zero_pp_rank_0_*model_states.pt"),
    "zero-optimizer": lambda folder: _pickle_in(_copy(_ZERO(2), folder), "zero_pp_rank_0_*optim_states.pt"),
    # That fixture is the `state_dict()` of an `nn.Linear(2, 3)` on each of 2 FSDP2 ranks, from torch 2.13.
    "dtensor": lambda folder: _pickle_in(_copy("fixtures/verl", folder), "model_*_0.pt"),
}


def read(path):
    """What `sk.read` does, but with no collective, which would turn every error into a `CheckpointError`."""
    from shardkeep._errors import CheckpointError
    from shardkeep._formats.registry import open_source
    from shardkeep._io.device_copy import Fence
    from shardkeep._io.tensor_reads import Reads
    from shardkeep._state.build import Builder
    from shardkeep._state.records import Classes

    with contextlib.suppress(CheckpointError), contextlib.closing(open_source(path)) as source:
        if sum(getattr(node, "nbytes", 0) for node in source.tree.values()) <= _MOST_READ:
            (builder := Builder(source, Classes())).build("")
            Reads(source, builder.read_items).run(Fence())
            return True
    return False


def fuzz(name, seconds):
    import atheris

    with atheris.instrument_imports(include=["shardkeep"]):
        from shardkeep._formats import registry

        for row in registry.FORMATS.values():
            registry.resolve(row.reader)
    warnings.simplefilter("ignore")
    logging.disable()
    (corpus := ROOT / "build/fuzz" / name).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path, seed, put = TARGETS[name](Path(folder))
        (corpus / "seed").write_bytes(seed)
        limits = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=2048", f"-artifact_prefix={corpus}-"]
        atheris.Setup([name, str(corpus), *limits], lambda data: (put(data), read(path)))
        atheris.Fuzz()


if __name__ == "__main__":
    seconds, *names = sys.argv[1:]
    if len(names) == 1:
        fuzz(names[0], seconds)  # which ends the process
    failed = [name for name in names or TARGETS if subprocess.run([sys.executable, __file__, seconds, name]).returncode]
    sys.exit(f"These failed: {failed}" if failed else 0)
