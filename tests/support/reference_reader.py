"""A second reader, which follows docs/format.md and shares no code with shardkeep."""

import itertools
import json
import math
import re
import struct
from pathlib import Path
from typing import NamedTuple

import safetensors
import xxhash
import zstandard


class Tensor(NamedTuple):
    dtype: str
    shape: list
    data: bytes


class Reader:
    def __init__(self, directory):
        self.directory = Path(directory)
        numbered = [re.fullmatch(r"shardkeep-(\d{6,})\.json", path.name) for path in self.directory.iterdir()]
        raw = (self.directory / max(filter(None, numbered), key=lambda match: int(match[1]))[0]).read_bytes()
        assert raw[-32:] == b',"checksum":"%s"}\n' % xxhash.xxh3_64_hexdigest(raw[:-32]).encode()
        self.manifest = manifest = json.loads(raw)
        assert (manifest["format"], manifest["version"], manifest["hash"]) == ("shardkeep", 1, "xxh3_64")
        assert set(manifest["required_features"]) <= {"tensor_subclasses", "sparse_tensors", "delta"}
        self.entries = {}
        for record in manifest["data_files"]:
            self.entries.setdefault(record["rank"], {}).update(self._data_file(record))

        if "delta" in manifest["required_features"]:
            base = Reader(self.directory.parent / manifest["notes"]["base_name"])
            assert base.manifest["save_id"] == manifest["notes"]["base"]
            for rank, entries in self.entries.items():
                for name in [name.removesuffix("delta") for name in entries if name.endswith("]delta")]:
                    entries[name] = self._changed(name, base.entries[rank][name], entries.pop(name + "delta"))

    def _changed(self, name, old, entry):
        spans = re.findall(r"(\d+):(\d+)", name.rpartition("[")[2])
        width, size = (
            len(old) // math.prod(int(stop) - int(start) for start, stop in spans),
            self.manifest["block_size"],
        )
        new, start = bytearray(old), 0
        for block, (end, hashed, checksum) in enumerate(
            struct.iter_unpack("<3Q", entry[-24 * math.ceil(len(old) / size) :])
        ):
            planes = zstandard.decompress(entry[start:end]) if end > start else b""
            count, position, start = len(planes) // (4 + width), block * size // width, end
            for number in range(count):
                gap, folded = (
                    int.from_bytes(each, "little") for each in (planes[number::count][:4], planes[number::count][4:])
                )
                at = (position := position + gap) * width
                value = int.from_bytes(new[at : at + width], "little") + (-(folded + 1) if folded % 2 else folded) // 2
                new[at : at + width] = (value := value % 256**width).to_bytes(width, "little")
                mixed = (position * 0x9E3779B97F4A7C15 ^ value) * 0xBF58476D1CE4E5B9 % 2**64
                checksum -= mixed ^ mixed >> 32
            assert checksum % 2**64 == 0 and xxhash.xxh3_64_intdigest(new[block * size :][:size]) == hashed
        return bytes(new)

    def _data_file(self, record):
        raw = (self.directory / record["name"]).read_bytes()
        header = raw[: record["header_size"]]
        assert len(raw) == record["size"] and len(header) % 4096 == 0
        assert xxhash.xxh3_64_hexdigest(header) == record["header_hash"]
        entries = {name: bytes(entry["data"]) for name, entry in safetensors.deserialize(raw)}
        table = entries.pop("hashes")
        assert xxhash.xxh3_64_hexdigest(table) == record["table_hash"]
        described, size = json.loads(header[8:]), self.manifest["block_size"]
        in_order = [entries[name] for name in sorted(entries, key=lambda name: described[name]["data_offsets"])]
        blocks = [data[at : at + size] for data in in_order for at in range(0, len(data), size)]
        assert table == b"".join(xxhash.xxh3_64_intdigest(block).to_bytes(8, "little") for block in blocks)
        return entries

    def files(self):
        found = {}
        for name, record in self.manifest["user_files"].items():
            data = found[name] = (self.directory / self.manifest["save_id"] / "files" / name).read_bytes()
            assert (len(data), xxhash.xxh3_64_hexdigest(data)) == (record["size"], record["hash"])
        return found

    def leaves(self):
        """Tensors, and values as parsed JSON, by key. What a rank kept for itself is under (key, rank)."""
        found = self._leaves(self.manifest)
        spans = [
            span for node in self.manifest["tree"].values() if node["kind"] == "per_rank" for span in node["ranks"]
        ]
        for rank in sorted({rank for start, stop in spans for rank in range(start, stop)}):
            own = self._leaves(json.loads(self.entries[rank]["per-rank"]))
            found |= {(key, rank): leaf for key, leaf in own.items()}
        return found

    def composites(self):
        """For each tensor that is made of others: its type, its class or layout, its description, and its parts."""
        leaves, found = self.leaves(), {}
        for key, node in self.manifest["tree"].items():
            if node["kind"] == "branch" and node["type"] in ("subclass", "sparse"):
                feature = {"subclass": "tensor_subclasses", "sparse": "sparse_tensors"}[node["type"]]
                assert feature in self.manifest["required_features"]
                parts = {k[len(key) + 1 :]: each for k, each in leaves.items() if str(k).startswith(f"{key}/")}
                found[key] = node["type"], node["detail"], dict(parts.pop("(spec)")["dict"]), parts
        return found

    def _leaves(self, holder):
        found = {}
        for key, node in holder["tree"].items():
            if node["kind"] == "tensor":
                stored = node.get("same_as") or key
                found[key] = self._tensor(stored, holder["tree"][stored])
            elif node["kind"] == "value" and node.get("index") is not None:
                found[key] = holder["values"][node["index"]]
            elif node["kind"] == "value":
                found[key] = json.loads(self.entries[node.get("rank", 0)][f"{key}[value]"])
        return found

    def _tensor(self, key, node):
        shape, elements = node["shape"], {}
        for rank, box in self._chunks(node) if math.prod(shape) else []:
            if count := math.prod(stop - start for start, stop in box):
                data = self.entries[rank][key + "[" + ",".join(f"{start}:{stop}" for start, stop in box) + "]"]
                size = len(data) // count
                for number, index in enumerate(itertools.product(*(range(*span) for span in box))):
                    assert index not in elements
                    elements[index] = data[number * size : (number + 1) * size]
        assert len(elements) == math.prod(shape)
        return Tensor(node["dtype"], shape, b"".join(elements[index] for index in sorted(elements)))

    def _chunks(self, node):
        if node.get("layout") is None:
            yield node.get("rank", 0), [(0, size) for size in node["shape"]]
            return
        layout = self.manifest["layouts"][node["layout"]]
        for offset, shape, holders in zip(layout["offsets"], layout["shapes"], layout["holders"], strict=True):
            count = min(node.get("split", 1), len(holders))
            axis = next((axis for axis, size in enumerate(shape) if size > 1), 0)
            for part in range(count):
                box = [(at, at + size) for at, size in zip(offset, shape, strict=True)]
                box[axis] = tuple(offset[axis] + shape[axis] * edge // count for edge in (part, part + 1))
                yield holders[(node.get("turn", 0) + part) % len(holders)], box
