"""Damaged and crafted checkpoints yield the right data, or an error that names the file or the key."""

import copy
import json
import os
import random
import resource
import shutil
import time

import pytest
import torch
from ranks import run_ranks
from reference_reader import Reader
from tampering import entries_of, header_of, manifest_of, manifest_path, put_bytes, put_header, seal

import shardkeep as sk
from shardkeep._formats.native.manifest import decode

ROWS = torch.arange(24.0).view(6, 4)


def small_state(rank):
    tied = torch.arange(3)
    return {
        "rows": sk.Shard(ROWS[3 * rank : 3 * rank + 3].clone(), (6, 4), (3 * rank, 0)),
        "pair": [tied, tied],
        "empty": torch.empty(0, 2),
        "own": sk.PerRank({"t": torch.full((2,), rank), "n": rank}),
        "step": 7,
        "large": "x" * 5000,
    }


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    (folder / "vocab").write_text("some words")
    run_ranks(2, lambda rank: sk.save(small_state(rank), folder / "ckpt", files={"vocab.txt": folder / "vocab"}))
    return folder / "ckpt"


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "ckpt")


def files_in(path):
    return sorted((file for file in path.rglob("*") if file.is_file()), key=lambda file: file.name)


def load_all(path):
    """Load every rank's state, and so every byte."""
    pair = [torch.zeros(3, dtype=torch.int64) for _ in range(2)]
    state = {"rows": torch.zeros(6, 4), "pair": pair, "empty": torch.empty(0, 2), "own": None, "step": 0, "large": ""}
    sk.load(state, path, per_rank=list)
    return state


def assert_damaged(path, *words):
    """Check that every reader refuses the checkpoint, and return the error of the load."""
    report = sk.verify(path)
    assert not report and len(report.problems) == 1 and all(word in report.problems[0] for word in words), report
    for attempt in (sk.read, load_all):
        with pytest.raises(sk.DamageError) as caught:
            attempt(path)
        assert all(word in str(caught.value) for word in words), caught.value
    return caught.value


def positions(file, rng):
    """Both ends of every region of a file, and some bytes anywhere."""
    data = file.read_bytes()
    edges = [0, len(data), *rng.sample(range(len(data)), 10)]
    if file.suffix == ".safetensors":
        start = 8 + int.from_bytes(data[:8], "little")
        edges += [8, *(start + entry["data_offsets"][0] for entry in json.loads(data[8:start]).values())]
    elif file.suffix == ".json":
        edges += [*range(len(data) - 32, len(data)), data.index(b'"version":') + 10]
    return sorted({at for edge in edges for at in (edge - 1, edge) if 0 <= at < len(data)})


@pytest.mark.parametrize("number", range(4))
def test_a_flipped_bit_or_a_cut_anywhere(path, number):
    file, rng = files_in(path)[number], random.Random(number)
    data = file.read_bytes()
    for at in positions(file, rng):
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        assert_damaged(path, file.name, "damaged")
        file.write_bytes(data[:at])
        assert not assert_damaged(path, file.name).target_modified
    file.write_bytes(data + b"\n")
    assert_damaged(path, file.name)
    file.write_bytes(data)
    assert sk.verify(path).ok and torch.equal(load_all(path)["rows"], ROWS)


def test_every_flipped_bit_of_a_manifest_is_damage(path):
    data = manifest_path(path).read_bytes()
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(sk.DamageError):
            decode(bytes(flipped), "manifest")


def test_a_flipped_block_names_its_key_and_spares_other_blocks(tmp_path):
    weight = torch.rand(3 << 18)
    sk.save({"weight": weight}, tmp_path)
    (file,) = tmp_path.glob("*/*.safetensors")
    data = bytearray(file.read_bytes())
    data[4096 + (2 << 20) + 5] ^= 1
    file.write_bytes(data)
    with pytest.raises(sk.DamageError, match=f"{file.name}.*'weight'"):
        sk.load({"weight": sk.Shard(torch.zeros(1), weight.shape, (len(weight) - 1,))}, tmp_path)
    head = sk.Shard(torch.zeros(10), weight.shape, (0,))
    sk.load({"weight": head}, tmp_path)
    assert torch.equal(head.tensor, weight[:10])


@pytest.mark.parametrize("name", ["rank-00000-0.safetensors", "rank-00001-0.safetensors", "vocab.txt"])
@pytest.mark.parametrize("stand_in", [None, os.mkdir, os.mkfifo])
def test_a_missing_file(path, name, stand_in):
    (file,) = path.rglob(name)
    file.unlink()
    if stand_in:
        stand_in(file)
    assert not assert_damaged(path, name, "missing").target_modified
    assert not sk.inspect(path).complete


@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
def test_every_rank_names_the_damaged_file(path, damage):
    (file,) = path.rglob("rank-00001-0.safetensors")
    data = bytearray(file.read_bytes())
    data[data.index(ROWS[3:].numpy().tobytes())] ^= 1
    file.unlink() if damage == "missing" else file.write_bytes(data[:-1] if damage == "cut" else data)

    def load(rank):
        state = small_state(rank) | {"step": 0}
        with pytest.raises(sk.DamageError, match=file.name) as caught:
            sk.load(state, path)
        return state["step"], caught.value.target_modified

    assert run_ranks(2, load) == [(0, damage == "flipped")] * 2


def test_an_older_manifest_never_stands_in_for_a_damaged_one(path):
    (path / "shardkeep-000002.json").write_bytes(manifest_path(path).read_bytes()[:-5])
    assert_damaged(path, "shardkeep-000002.json")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "version 2"),
        ({"version": 2, "hash": {"name": "other"}, "required_features": {}, "tree": []}, "version 2"),
        ({"required_features": ["zstd", "parity"]}, "parity, zstd"),
        ({"hash": "blake3"}, "blake3"),
    ],
)
def test_a_newer_format_is_refused_by_name(path, change, words):
    seal(path, manifest_of(path) | change)
    before = files_in(path)
    for attempt in (sk.read, sk.verify, sk.inspect, load_all, lambda path: sk.save({}, path, overwrite=True)):
        with pytest.raises(sk.CheckpointError, match=f"shardkeep-000001.json.*{words}.*Upgrade") as caught:
            attempt(path)
        assert not isinstance(caught.value, sk.DamageError)
    assert files_in(path) == before


def test_unknown_fields_are_ignored(path):
    manifest = manifest_of(path)
    for record in (manifest, manifest["tree"]["rows"], manifest["layouts"][0], manifest["data_files"][0]):
        record["later"] = {"a": [1]}
    record = manifest["data_files"][1]
    put_header(path, record, header_of(path, record) | {"__metadata__": {"format": "pt"}})
    seal(path, manifest)
    assert sk.verify(path).ok and torch.equal(sk.read(path)["rows"], ROWS)


@pytest.mark.parametrize("name", ["../secret", "a/../../secret", "/secret", "a//b", ".", "", "a\\..\\b", "a\0"])
@pytest.mark.parametrize("field", ["data_files", "user_files"])
def test_file_names_stay_inside(path, name, field):
    manifest = manifest_of(path)
    if field == "data_files":
        manifest[field][0]["name"] = name
    else:
        manifest[field] = {name: manifest[field]["vocab.txt"]}
    seal(path, manifest)
    assert_damaged(path, "shardkeep-000001.json", "inside the checkpoint's directory")


def with_node(key, **fields):
    return lambda path, manifest: manifest["tree"][key].update(fields)


def with_value(value):
    return lambda path, manifest: manifest["values"].__setitem__(manifest["tree"]["step"]["index"], value)


def huge_file(path, manifest):
    manifest["data_files"][0]["size"] = 2**50
    manifest["tree"]["empty"]["shape"] = [2**40]


def deep_tree(path, manifest):
    manifest["tree"] |= {"/".join("d" * depth): {"kind": "branch", "type": "dict"} for depth in range(1, 1200)}


def deep_json(path, manifest):
    return json.dumps(manifest).replace('"notes": {}', '"notes": {"a":' + "[" * 10**6 + "]" * 10**6 + "}").encode()


def deep_header(path, manifest):
    put_header(path, manifest["data_files"][0], b'{"a":{"b":' + b"[" * 10**6 + b"]" * 10**6 + b"}}")


def huge_own_tensor(path, manifest):
    record = manifest["data_files"][0]
    own = json.loads(entries_of(path, record)["per-rank"])
    own["tree"]["own/t"]["shape"] = [2**40]
    put_bytes(path, record, "per-rank", json.dumps(own).encode())


def many_ranks(path, manifest):
    manifest["world_size"] = 2**20
    manifest["tree"] |= {f"k{n}": manifest["tree"]["own"] | {"ranks": [[0, 2**20]]} for n in range(2000)}


def many_places(path, manifest):
    manifest.update(world_size=2**20, places=[{"host": "", "path": "", "ranks": [[0, 2**20]]}] * 2000)


def many_corners(path, manifest):
    record, shape = manifest["data_files"][0], [2] * 20
    os.truncate(path / record["name"], 5 << 20)
    record["size"] = 5 << 20
    manifest["layouts"].append({"shape": shape, "offsets": [[0] * 20], "shapes": [[1] * 20], "holders": [[0]]})
    node = {"kind": "tensor", "dtype": "uint8", "shape": shape, "layout": len(manifest["layouts"]) - 1}
    manifest["tree"] = {"": manifest["tree"][""], "corners": node}


ABSURD = {
    "huge tensor": with_node("empty", shape=[2**20, 2**20]),
    "huge empty tensor": with_node("empty", shape=[0, 2**62, 2**62]),
    "many axes": with_node("empty", shape=[0] * 1000),
    "array of a torch dtype": with_node("empty", dtype="bfloat16", numpy=True),
    "huge deque": with_node("pair", type="deque", detail="9" * 30),
    "huge world": lambda path, manifest: manifest.update(world_size=2**40),
    "tiny blocks": lambda path, manifest: manifest.update(block_size=1),
    "a file twice": lambda path, manifest: manifest["data_files"].append(manifest["data_files"][0]),
    "tuple of a huge range": with_value({"tuple": {"range": [0, 2**22, 1]}}),
    "array with text in its shape": with_value({"numpy": ["<f4", ["a", 2**27], ""]}),
    **{f.__name__: f for f in (huge_file, deep_tree, deep_json, deep_header, huge_own_tensor)},
    **{f.__name__: f for f in (many_ranks, many_places, many_corners)},
}


@pytest.mark.parametrize("case", ABSURD)
def test_absurd_sizes_are_refused_quickly_in_little_memory(path, original, case):
    manifest = manifest_of(path)
    seal(path, ABSURD[case](path, manifest) or manifest)

    def attempt(rank):
        sk.read(original)
        before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        with pytest.raises(sk.DamageError, match=f"{path}|'step'"):
            sk.read(path)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, time.process_time() - started

    ((kibibytes, cpu_seconds),) = run_ranks(1, attempt, init=False)
    assert kibibytes < 100 << 10 and cpu_seconds < 5


def test_a_huge_manifest_is_not_read(path):
    os.truncate(manifest_path(path), 1 << 36)
    assert_damaged(path, "shardkeep-000001.json", "limit")


@pytest.mark.parametrize(("offset", "words"), [(2, "overlap"), (4, "outside")])
def test_a_layout_must_cover_its_tensor(path, offset, words):
    manifest = manifest_of(path)
    manifest["layouts"][0]["offsets"][1][0] = offset
    seal(path, manifest)
    assert_damaged(path, "'rows'", words)


def test_a_manifest_and_a_header_must_agree_on_a_dtype(path):
    manifest = manifest_of(path)
    manifest["tree"]["rows"]["dtype"] = "int32"
    seal(path, manifest)
    with pytest.raises(sk.DamageError, match="rows.*F32.*I32"):
        sk.read(path)


ODD = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    2**31,
    2**62,
    2**64,
    0.5,
    "",
    "..",
    "a/b",
    "#",
    "%ff",
    "rows",
    "pair/0",
    [],
    {},
    [0],
    [[]],
]
WORDS = [
    "tensor",
    "value",
    "branch",
    "per_rank",
    "unsaved",
    "list",
    "deque",
    "namespace",
    "dataclass",
    "module",
    "int32",
]
FIELDS = ["layout", "turn", "split", "rank", "same_as", "numpy", "index", "detail", "#[1]", "pair/x", "own/t/u", "'"]


def slots_of(document):
    for name in list(document) if isinstance(document, dict) else range(len(document)):
        yield document, name
        if isinstance(document[name], dict | list):
            yield from slots_of(document[name])


def mutate(document, rng):
    """Replace, nudge, drop, repeat, rename or add one thing, at any depth."""
    slots = list(slots_of(document))
    (holder, name), (other, other_name) = rng.choice(slots), rng.choice(slots)
    new = copy.deepcopy(rng.choice([rng.choice(ODD), rng.choice(ODD), rng.choice(WORDS), other[other_name]]))
    move = rng.randrange(6)
    if move < 2 and type(holder[name]) is int:
        holder[name] += rng.choice([-1, 1, 8])
    elif move == 2:
        del holder[name]
    elif move == 3 and isinstance(holder, list):
        holder.append(copy.deepcopy(holder[name]))
    elif move in (3, 4) and isinstance(holder, dict):
        holder[rng.choice(FIELDS)] = holder.pop(name) if move == 3 else new
    else:
        holder[name] = new


def tensors_in(tree):
    """The bytes of each tensor that has any."""
    if hasattr(tree, "shape"):
        data = torch.as_tensor(tree).reshape(-1)
        return {data.view(torch.uint8).numpy().tobytes()} if len(data) else set()
    if isinstance(tree, str | int | float | None):
        return set()
    tree = vars(tree) if hasattr(tree, "__dict__") and not isinstance(tree, dict) else tree
    return set().union(*map(tensors_in, tree.values() if isinstance(tree, dict) else tree))


@pytest.mark.parametrize("part", ["manifest", "tree", "header", "per-rank"])
def test_mutations(path, part):
    pristine = {file: file.read_bytes() for file in files_in(path)}
    saved = {leaf.data for leaf in Reader(path).leaves().values() if hasattr(leaf, "data")}
    outcomes = set()
    for seed in range(100):
        rng = random.Random(f"{part} {seed}")
        manifest = manifest_of(path)
        record = rng.choice(manifest["data_files"])
        document = {
            "manifest": manifest,
            "tree": [manifest["tree"], manifest["layouts"]],
            "header": header_of(path, record),
            "per-rank": json.loads(entries_of(path, record)["per-rank"]),
        }[part]
        for _ in range(rng.choice([1, 1, 2])):
            mutate(document, rng)
        if part == "header":
            put_header(path, record, document)
        elif part == "per-rank":
            put_bytes(path, record, "per-rank", json.dumps(document).encode())
        if seed % 8:
            seal(path, manifest)
        elif part in ("manifest", "tree"):
            text = json.dumps(manifest).encode()[:-1] + pristine[manifest_path(path)][-32:]
            manifest_path(path).write_bytes(text)
        for attempt in (sk.read, load_all, sk.verify, sk.inspect, lambda path: sk.diff(path, path)):
            try:
                result = attempt(path)
            except sk.CheckpointError as error:
                outcomes.add("refused")
                assert isinstance(error, sk.DamageError | sk.StateError) or "Upgrade" in str(error), (seed, error)
                assert str(path) in str(error), (seed, error)
            else:
                if attempt in (sk.read, load_all):
                    outcomes.add("read")
                    assert seed % 8 and tensors_in(result) <= saved, (seed, document)
        for file, data in pristine.items():
            file.write_bytes(data)
    assert outcomes == {"refused", "read"}


def test_mutations_of_a_model_and_its_optimizer(tmp_path):
    def new_state():
        model = torch.nn.Linear(2, 2)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    state = new_state()
    state["model"](torch.ones(2)).sum().backward()
    state["optimizer"].step()
    sk.save(state, tmp_path)
    pristine, faults = manifest_of(tmp_path), {}
    for seed in range(250):
        manifest = copy.deepcopy(pristine)
        mutate([manifest["tree"], manifest["values"]], random.Random(seed))
        seal(tmp_path, manifest)
        target = new_state()
        try:
            sk.load(target, tmp_path)
        except sk.CheckpointError as error:
            if not isinstance(error, sk.DamageError | sk.StateError):
                faults[seed] = repr(error)
        else:
            assert torch.equal(target["model"].weight, state["model"].weight), seed
    assert not faults
