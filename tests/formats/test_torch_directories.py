"""Directories of `torch.save` files: verl's, torch-checkpointing's and Hugging Face's. Also files of old torches."""

import json
import shutil

import hf_models as hf
import pytest
import torch
from nodes import failure_of
from ranks import HUGGING_FACE, run_ranks
from subclasses import bits, sharded, step, two_layers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep as sk

PRELOAD = HUGGING_FACE


def save_as_verl(folder, rank, **parts):
    folder.mkdir(exist_ok=True)
    for kind, state in parts.items():
        torch.save(state, folder / f"{kind}_world_size_{torch.distributed.get_world_size()}_rank_{rank}.pt")
    torch.distributed.barrier()


def training(seed):
    return {
        "model": (model := sharded(hf.tiny("llama", seed=seed))),
        "optimizer": torch.optim.AdamW(model.parameters()),
    }


@pytest.fixture(scope="module")
def verl(tmp_path_factory):
    """A folder as verl's FSDP2 workers write it on 3 ranks, the weights in it, and those one step later."""
    folder = tmp_path_factory.mktemp("verl") / "actor"

    def job(rank):
        step(**(state := training(0)))
        extra = {"lr_scheduler": {"last_epoch": 1}, "rng": {"cpu": torch.tensor([rank])}}
        save_as_verl(
            folder, rank, model=state["model"].state_dict(), optim=state["optimizer"].state_dict(), extra_state=extra
        )
        state["model"].config.architectures = ["LlamaForCausalLM"]
        state["model"].config.save_pretrained(folder / "huggingface") if rank == 0 else None
        saved = hf.tensors_of(state["model"])
        saved = {name: each.clone() for name, each in saved.items()}
        step(**state)
        return saved, hf.tensors_of(state["model"])

    return folder, *run_ranks(3, job)[0]


@pytest.mark.parametrize("ranks", [2, 3])
def test_verls_files_resume_at_any_world_size(ranks, verl):
    folder, _, later = verl

    def job(rank):
        sk.load(state := training(1) | {"extra_state": None}, folder, per_rank="first")
        extra = state.pop("extra_state")
        step(**state)
        return hf.differences(hf.tensors_of(state["model"]), later), extra["rng"]["cpu"].item()

    assert run_ranks(ranks, job) == [([], rank if ranks == 3 else 0) for rank in range(ranks)]


def test_verls_files_are_verified_and_converted(verl, tmp_path):
    folder, saved, _ = verl
    assert sk.verify(folder).ok and (sk.inspect(folder).format, sk.inspect(folder).world_size) == ("verl", 3)
    sk.convert(folder, tmp_path / "hf", to="hf")
    assert not hf.differences(hf.tensors_of(hf.opened(tmp_path / "hf")), saved)
    sk.convert(folder, tmp_path / "ours", to="shardkeep")
    assert sk.diff(folder, tmp_path / "ours").ok
    assert [each["rng"]["cpu"].item() for each in sk.read(tmp_path / "ours")["extra_state"]] == [0, 1, 2]


def test_one_ranks_file_and_a_missing_or_misplaced_one_are_refused(verl, tmp_path):
    folder = shutil.copytree(verl[0], tmp_path / "actor")
    first, second, last = sorted(folder.glob("model_*"))
    error, message, *_ = failure_of(sk.convert, first, tmp_path / "out", to="hf")
    assert error == "CheckpointError" and "only one rank's part" in message and "give the directory" in message
    last.unlink()
    sk.load({"model": {"lm_head.weight": sk.Shard(torch.zeros(40, 32), (96, 32), (0, 0))}}, folder, extra="ignore")
    with pytest.raises(sk.DamageError, match=f"{last.name} is missing"):
        sk.load({"model": hf.tiny("llama")}, folder)
    shutil.copy(second, last)
    with pytest.raises(sk.DamageError, match=f"{last.name} .* of another rank"):
        sk.read(folder)


def test_two_dimensional_meshes_and_pipeline_stages(tmp_path):
    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        stage = two_layers(0)[rank % 2 : rank % 2 + 1]
        for name, model in {
            "hsdp": fully_shard(two_layers(0), mesh=mesh),
            "tensor": fully_shard(parallelize_module(two_layers(0), mesh["inner"], plan), mesh=mesh["outer"]),
            "pipeline": fully_shard(stage, mesh=mesh["outer"]),
            "replicas": two_layers(0),
        }.items():
            save_as_verl(tmp_path / name, rank, model=model.state_dict())

    run_ranks(4, job)
    for name in "hsdp", "tensor", "pipeline", "replicas":
        assert bits(sk.read(tmp_path / name)["model"]) == bits(two_layers(0).state_dict()), name


def test_torch_checkpointings_own_files(tmp_path):
    pytest.importorskip("torch_checkpointing")

    def job(rank):
        from torch_checkpointing import CheckpointManager, metadata_manager
        from torch_checkpointing.default_resharder import DefaultResharder
        from torch_checkpointing.schema import ItemSpec
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        def gather(self, data, *_, **__):  # its own gathers through a GPU
            torch.distributed.all_gather_object(found := [None, None], data)
            return dict(enumerate(found))

        metadata_manager.DefaultMetadataManager._all_gather_pickled_data = gather
        for name, items in {"plain": {}, "described": {"model": ItemSpec(resharder=DefaultResharder())}}.items():
            config = CheckpointManager.Config.with_sync_save()
            config.storage_config, config.items = LocalFileSystemStorageConfig(use_direct_io=False), items
            config.build().save(str(tmp_path / name), {"model": sharded(two_layers(0)).state_dict(), "position": rank})
            torch.distributed.barrier()

    run_ranks(2, job)
    assert (tmp_path / "described/metadata.pkl").exists()
    for folder in tmp_path / "plain", tmp_path / "described":
        sk.load(state := {"model": two_layers(1), "position": 0}, folder, per_rank=sum)
        assert bits(state["model"].state_dict()) == bits(two_layers(0).state_dict()) and state["position"] == 1
        assert sk.inspect(folder).format == "torch-checkpointing" and sk.verify(folder).ok
        for file in folder.glob("*_1.pt"):
            file.unlink()
        with pytest.raises(sk.DamageError, match=r"_1\.pt is missing"):
            sk.read(folder)


def test_files_that_are_numbered_by_epoch_are_not_taken_for_ranks(tmp_path):
    for epoch in range(2):
        torch.save(two_layers(epoch).state_dict(), tmp_path / f"model_{epoch}.pt")
    with pytest.raises(sk.NotFoundError, match="give that file's path"):
        sk.read(tmp_path)


@pytest.mark.parametrize("form", ["one", "indexed", "numbered", "legacy"])
def test_a_folder_of_bin_files_equals_from_pretrained(form, tmp_path):
    hf.tiny("mixtral", tie_word_embeddings=True).save_pretrained(safe := tmp_path / "safe")
    folder, weights = (
        shutil.copytree(safe, tmp_path / "bin", ignore=shutil.ignore_patterns("*.safetensors")),
        hf.weights_in(safe),
    )
    files = ["pytorch_model.bin"] if form == "one" else [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    homes = {name: files[number % len(files)] for number, name in enumerate(weights)}
    for file in files:
        part = {name: each for name, each in weights.items() if homes[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=form != "legacy")
    if form in ("indexed", "legacy"):
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    sk.load(model := hf.on_meta(folder), folder, device="cpu")
    assert not hf.differences(hf.tensors_of(model), hf.tensors_of(hf.opened(safe)))
    sk.convert(folder, tmp_path / "out", to="hf")
    assert not hf.differences(hf.weights_in(tmp_path / "out"), weights) and sk.verify(folder).ok
    if form != "one":
        (folder / files[1]).unlink()
        with pytest.raises(sk.DamageError, match=f"{files[1]} is missing"):
            sk.read(folder)


def test_a_file_from_before_torch_1_6(tmp_path):
    base = torch.arange(12.0).view(3, 4)
    saved = {"view": base.t()[1:], "base": base, "half": base.half(), "empty": torch.ones(0), "text": ["é" * 9] * 2}
    saved["long"] = list(range(70_000))  # so that its pickle is longer than the first read
    torch.save(saved, path := tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    found = sk.read(path)
    assert [found.pop(name) for name in ("text", "long")] == [saved.pop(name) for name in ("text", "long")]
    assert bits(found) == bits(saved) and "without CRC" in sk.verify(path).checked
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(sk.DamageError, match="cut short"):
        sk.read(path)
