"""Write the folder of a Hugging Face model or of a PEFT adapter. One process may write it all, or several share it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from shardkeep._core import keys
from shardkeep._core.dtypes import ITEMSIZE, SAFETENSORS_NAME
from shardkeep._errors import StateError
from shardkeep._formats import hf
from shardkeep._formats.conversion import Conversion, LazyState
from shardkeep._formats.native.datafile import Entry, frame_header
from shardkeep._formats.native.manifest import MAX_HEADER_BYTES
from shardkeep._io.block_writes import Part, write_parts
from shardkeep._mapping import adapters, gpt
from shardkeep._mapping.families import EMBEDDING
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._mapping.model_config import CONFIG, encode_config, is_plain_json, stated_vocabulary
from shardkeep._mapping.pretrained import Pretrained
from shardkeep._mapping.transformers_rules import VOCABULARY, Rules, Tensors

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
#: The names that weights take, and so no other file may have.
WEIGHT_FILE = re.compile(r"(adapter_)?model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?\Z")


class Folder(NamedTuple):
    """The files to write. The folder counts as a checkpoint once `listing` is there, so that one is written last.

    Attributes:
        weights: The tensors of each safetensors file.
        others: The other files, each as its contents or as the path of a local file.
    """

    weights: dict[str, Tensors]
    others: dict[str, str | bytes]
    listing: str

    @property
    def names(self) -> list[str]:
        return sorted([*self.others, *self.weights], key=lambda name: name == self.listing)

    def write(self, job: Conversion, names: Iterable[str]) -> None:
        for name in names:
            if name in self.weights:
                _write_weights(job, name, self.weights[name])
            else:
                job.add_files({name: self.others[name]})


def write(job: Conversion) -> None:
    (folder := plan_model(job)).write(job, folder.names)


def write_adapter(job: Conversion) -> None:
    (folder := plan_adapter(job)).write(job, folder.names)


def plan_model(job: Conversion) -> Folder:
    files, saved = job.model_files(), job.read(CONFIG)
    if job.has_gpt:
        tensors, config = gpt.to_hf(LazyState(job.state.saved, None).mapping(job.root), files)
        model = Pretrained(tensors, config, job.dtype, job.reader, job.root, True, None, job.warn)
        tensors, config = model.tensors, model.config
    else:
        if job.from_megatron:
            job.warn("This Megatron checkpoint has no %r, so its tensors keep their names.", EMBEDDING.megatron)
        tensors, config = _model_of(job)
        if not config and not job.from_megatron:
            job.warn(
                "There is no config.json, so from_pretrained cannot open this folder, and the weights' names are not "
                "checked. If this is a transformers model, give its config and tokenizer with files= or --files."
            )
    others: dict[str, str | bytes] = {
        name: path for name, path in files.items() if not WEIGHT_FILE.match(name) and name != adapters.CONFIG
    }
    if config != saved or (CONFIG in files and not is_plain_json(files[CONFIG])):
        others[CONFIG] = encode_config(config)
    shards = _shards(job, tensors, job.shard_size)
    if len(shards) == 1:
        return Folder({_SINGLE: shards[0]}, others, _SINGLE)
    weights = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": each for number, each in enumerate(shards, 1)}
    homes = {tensor: name for name, shard in weights.items() for tensor in shard}
    others[_INDEX] = encode_config({"metadata": {"total_size": job.reader.total}, "weight_map": homes})
    return Folder(weights, others, _INDEX)


def _model_of(job: Conversion) -> tuple[Tensors, dict[str, Any]]:
    """Return a checkpoint's model as `save_pretrained` writes it, with any LoRA adapter merged, and its config."""
    tensors = job.model_tensors()
    if adapters.is_adapter(tensors):
        raise StateError(
            f"{job.source.location} has a PEFT adapter, and not its base model. Write it in the format 'peft', or load "
            "both into a model and export that."
        )
    if any(adapters.slot_of(name) or (adapters.PREFIX in name and adapters.is_wrapped([name])) for name in tensors):
        tensors, config, rules = _inside_wrappers(tensors), _adapter_config(job), job.rules
        with contextlib.suppress(StateError):  # `Pretrained` says what is wrong with the config
            rules = rules or Rules.of_config(job.read(CONFIG), len(tensors), None)
        adapter = job.adapter or adapters.only_adapter(tensors)
        tensors = adapters.merged(tensors, config, adapter, rules.transposed_layers() if rules else None)
    are_files, key = hf.NOTE in job.source.notes and job.model_key == keys.ROOT, keys.dotted(job.model_key)
    model = Pretrained(tensors, job.read(CONFIG), job.dtype, job.reader, key, are_files, job.rules, job.warn)
    return model.tensors, model.config


def plan_adapter(job: Conversion) -> Folder:
    tensors, config = _inside_wrappers(job.model_tensors()), None
    if not adapters.is_adapter(tensors):
        adapter, config = job.adapter or adapters.only_adapter(tensors), _adapter_config(job)
        tensors = adapters.to_files(tensors, config, adapter, _changed_embeddings(tensors, job.read(CONFIG)))
    config = (config or _adapter_config(job)) | {"inference_mode": True}
    if job.dtype:
        tensors = {name: tensor.cast(job.dtype) for name, tensor in tensors.items()}
    # With a config.json, transformers would take the folder for a whole model's.
    others: dict[str, str | bytes] = {
        name: path for name, path in job.model_files().items() if not WEIGHT_FILE.match(name) and name != CONFIG
    }
    (weights,) = _shards(job, tensors, sum(tensor.nbytes for tensor in tensors.values()))
    return Folder({adapters.WEIGHTS: weights}, others | {adapters.CONFIG: encode_config(config)}, adapters.WEIGHTS)


def _adapter_config(job: Conversion) -> dict[str, Any]:
    if not (config := job.read(adapters.CONFIG)):
        raise StateError(
            f"This is a PEFT model, and the checkpoint has no {adapters.CONFIG} to say how its adapter is scaled. Give "
            "that file with files= or --files. model.peft_config['default'].save_pretrained(folder) writes it."
        )
    return config


def _inside_wrappers(tensors: Tensors) -> Tensors:
    """Return the tensors of the one `PeftModel` within a larger module, under its own names."""
    prefixes = {name.partition(adapters.PREFIX)[0] for name in tensors if adapters.PREFIX in name}
    if len(prefixes) > 1:
        raise StateError(f"There are PEFT models at {sorted(prefixes)}. Choose one with key= or --key.")
    prefix = prefixes.pop() if prefixes else ""
    return {name[len(prefix) :]: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _changed_embeddings(tensors: Tensors, base_config: dict[str, Any]) -> list[str]:
    """Return the base's weights that PEFT puts with an adapter: embeddings that have one, or were resized."""
    size = stated_vocabulary(base_config)
    rows = {name: tensor.shape[:1] for name, tensor in tensors.items() if VOCABULARY.search(name)}
    adapted = {name for name in rows if ".base_layer." in name and ".token_adapter." not in name}
    changed = (name for name, count in rows.items() if name in adapted or (size and count != (size,)))
    return list(filter(None, map(adapters.base_name, changed)))


def _shards(job: Conversion, tensors: Tensors, shard_size: int) -> list[Tensors]:
    """Divide tensors between files. A tensor is never split: one over `shard_size` gets its own file."""
    shards: list[Tensors] = []
    room = 0
    for name, view in tensors.items():
        if view.dtype not in SAFETENSORS_NAME:
            raise StateError(f"{name!r} has the dtype {view.dtype}, which safetensors lacks.")
        if name == "__metadata__":
            raise StateError("A tensor has the name '__metadata__', which safetensors keeps for itself.")
        if not shards or view.nbytes > room:
            shards.append({})
            room = shard_size
        shards[-1][name] = view
        room -= view.nbytes
    job.reader.expect(list(tensors.values()))
    return shards or [{}]


def lay_out(file: str, tensors: Tensors) -> tuple[bytes, list[MappedTensor]]:
    """Return a file's header, and its tensors in the order in which they follow that."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    ordered, at = sorted(tensors.items(), key=lambda item: -ITEMSIZE[item[1].dtype]), 0  # keeps each aligned
    for name, view in ordered:
        header[name] = Entry(SAFETENSORS_NAME[view.dtype], view.shape, (at, at + view.nbytes))
        at += view.nbytes
    framed = frame_header(header)
    if len(framed) - 8 > MAX_HEADER_BYTES:
        raise StateError(f"{file} would have more tensors than its header can list. Choose smaller shards.")
    return framed, [view for _, view in ordered]


def _write_weights(job: Conversion, file: str, tensors: Tensors) -> None:
    header, views = lay_out(file, tensors)
    parts = [Part(view.nbytes, job.reader.filler(view)) for view in views]
    write_parts(job.directory, file, [Part.of_bytes(header), *parts])
