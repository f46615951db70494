"""A real Megatron Core, with its own classes, saves and loads through `install()`."""

import argparse
import importlib.util
import re
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron_ranks import with_megatron

import shardkeep as sk
from shardkeep.megatron import dist_checkpointing

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron.core"), reason="needs megatron-core")

LAYERS, HIDDEN, FFN, VOCABULARY = 2, 32, 48, 64


def gpt(tensor_parallel, pipeline_parallel, seed):
    """Initialized on the CPU, where Megatron draws each whole weight and then cuts it, whatever the layout."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor_parallel, pipeline_parallel, create_gloo_process_groups=False)
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=HIDDEN,
        ffn_hidden_size=FFN,
        num_attention_heads=8,
        num_query_groups=4,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        normalization="RMSNorm",
        add_bias_linear=False,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=tensor_parallel,
        pipeline_model_parallel_size=pipeline_parallel,
    )
    torch.manual_seed(seed)
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    model = GPTModel(config, spec, VOCABULARY, 16, position_embedding_type="rope", **ends)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_()
    return model


def queue_class():
    """The one that this release's training loop uses by default."""
    if importlib.util.find_spec("nvidia_resiliency_ext"):
        return importlib.import_module("nvidia_resiliency_ext.checkpointing.async_ckpt.core").AsyncCallsQueue
    return importlib.import_module("megatron.core.dist_checkpointing.strategies.async_utils").AsyncCallsQueue


def job(rank, root):
    import megatron_cpu
    from megatron.core import dist_checkpointing as dc
    from megatron.core.dist_checkpointing.serialization import get_default_save_sharded_strategy
    from megatron.core.dist_checkpointing.strategies import fully_parallel
    from megatron.core.enums import ModelType
    from megatron.core.transformer.enums import AttnBackend

    import shardkeep.megatron

    def loaded(tensor_parallel, path, *strategy):
        model = gpt(tensor_parallel, 1, seed=99)
        state = dc.load(
            {"model": model.sharded_state_dict()}, path, *strategy, strict=dc.validation.StrictHandling.RAISE_ALL
        )
        model.load_state_dict(state["model"])
        assert state["args"] == args and type(state["args"].signal) is signal.Signals
        return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    args = argparse.Namespace(kind=ModelType.encoder_or_decoder, attention=AttnBackend.auto, notes="x" * 9000)
    args.signal = signal.SIGTERM
    torch.serialization.add_safe_globals([signal.Signals])
    theirs, ours = root / "torch_dist", root / f"node{rank // 2}" / "iter_0000042"
    theirs.mkdir(exist_ok=True)
    if rank == 0:
        ours.mkdir(parents=True)
    model = gpt(2, 2, seed=rank // 2)
    with megatron_cpu.helper_processes():
        dc.save({"model": model.sharded_state_dict(), "args": args}, theirs)
    queue, finalized = queue_class()(), []  # as in the training loop, it is older than install()
    sharded = model.sharded_state_dict()
    expected = {size: loaded(size, theirs) for size in (4, 1)}
    group = [dist.new_group([each]) for each in range(4)][rank]  # Megatron has destroyed that model's groups
    strategy = fully_parallel.FullyParallelSaveStrategyWrapper(get_default_save_sharded_strategy(), group)

    shardkeep.megatron.install()
    shardkeep.megatron.install()
    request = dc.save({"model": sharded, "args": args}, ours, strategy, async_sharded_save=True)
    request.add_finalize_fn(lambda: finalized.append(dc.check_is_distributed_checkpoint(ours)))
    assert queue.schedule_async_request(request) == 0
    for parameter in model.parameters():
        parameter.data.zero_()
    while not queue.maybe_finalize_async_calls():
        pass
    assert finalized == [True] and queue.get_num_unfinalized_calls() == 0
    assert dc.load_common_state_dict(ours)["args"].kind is ModelType.encoder_or_decoder

    loader = fully_parallel.FullyParallelLoadStrategyWrapper(dc.serialization.get_default_load_sharded_strategy(ours))
    for size, path, *strategy in [(4, ours), (1, ours, loader), (4, theirs)]:
        torch.testing.assert_close(loaded(size, path, *strategy), expected[size], rtol=0, atol=0)
    fc1 = dc.load_tensors_metadata(ours)["decoder.layers.mlp.linear_fc1.weight"]
    assert type(fc1) is dc.ShardedTensor and fc1.global_shape == (LAYERS, 2 * FFN, HIDDEN)
    with pytest.raises(dc.core.CheckpointingException, match="'absent'") as caught:
        dc.load({"w": dc.ShardedTensor.from_rank_offsets("absent", torch.ones(1), replica_id=rank)}, ours)
    assert isinstance(caught.value, sk.CheckpointError)
    dist.barrier()
    return expected[1]


def test_a_gpt_saved_at_tp2_pp2_on_private_disks_loads_at_tp4_and_tp1_as_megatron_loads_its_own(tmp_path):
    whole = with_megatron(lambda run: run(4, job, tmp_path))[0]
    nodes = [tmp_path / f"node{node}" for node in range(2)]
    tree = sk.read([node / "iter_0000042" for node in nodes])
    for name in ("mlp.linear_fc1.weight", "self_attention.linear_qkv.weight"):
        stacked = torch.stack([whole[f"decoder.layers.{layer}.{name}"] for layer in range(LAYERS)])
        assert torch.equal(tree[f"decoder.layers.{name}"], stacked)
    trackers = [node / "latest_checkpointed_iteration.txt" for node in nodes]
    assert not trackers[0].exists() and trackers[1].read_text() == "42"  # rank 0's is the training loop's to write


def alone(function):
    return with_megatron(lambda run: run(1, lambda rank: function()))[0]


@pytest.mark.parametrize("absent", ["load_common_state_dict", "close"])
def test_a_release_that_cannot_be_served_is_refused_with_nothing_replaced(absent):
    def job():
        from megatron.core import dist_checkpointing as dc

        import shardkeep.megatron

        def routes():
            return dc.save, dc.serialization.load, queue_class().schedule_async_request

        before = routes()
        with pytest.MonkeyPatch.context() as patch:
            for owner in [queue_class()] if absent == "close" else [dc, dc.serialization]:
                patch.delattr(owner, absent)
            for _ in range(2):
                with pytest.raises(sk.CheckpointError, match=f"replaced nothing.*{absent}.*0.15 to 0.21"):
                    shardkeep.megatron.install()
            assert routes() == before
        shardkeep.megatron.install()
        return [new is old for new, old in zip(routes(), before, strict=True)]

    assert alone(job) == [False] * 3


def test_generators_in_the_rng_tracker_come_back_as_generators_from_either_format(tmp_path):
    def job():
        import megatron_cpu
        from megatron.core import dist_checkpointing as dc

        import shardkeep.megatron

        def state(generator):
            return {"rng": dc.ShardedObject("rng_state", [{"tracker": {"model": generator}}], (1,), (0,))}

        generator, paths = torch.Generator().manual_seed(5), [tmp_path / "theirs", tmp_path / "ours"]
        torch.rand(3, generator=generator)
        for path in paths:
            path.mkdir()
            with megatron_cpu.helper_processes():
                dc.save(state(generator), path)
            shardkeep.megatron.install()
        loaded = [dc.load(state(None), path)["rng"][0]["tracker"]["model"] for path in paths]
        return [torch.rand(3, generator=each).tolist() for each in (generator, *loaded)]

    expected, *drawn = alone(job)
    assert drawn == [expected] * 2
    assert [sk.inspect(tmp_path / name).format for name in ("theirs", "ours")] == ["megatron", "shardkeep"]


@pytest.mark.since(megatron="0.21")
def test_the_common_state_may_be_asked_for_with_cache_metadata(tmp_path):
    def job():
        from megatron.core import dist_checkpointing as dc

        import shardkeep.megatron

        shardkeep.megatron.install()
        dc.save({"iteration": 7}, tmp_path)
        return dc.load_common_state_dict(tmp_path, cache_metadata=True)

    assert alone(job) == {"iteration": 7}


@pytest.mark.since(megatron="0.19")
@pytest.mark.parametrize("persistent", [False, True])
def test_without_install_a_request_that_was_told_of_nvrx_finalizes_on_its_queue(persistent, tmp_path):
    def job():
        queue, finalized, weight = queue_class()(persistent=persistent), [], torch.arange(4.0)
        if persistent:
            queue.warmup_persistent_caller(0, cpu_shm_mode=True)  # or the worker asks for a GPU
        state = {"w": dist_checkpointing.ShardedTensor.from_rank_offsets("w", weight)}
        request = dist_checkpointing.save(state, tmp_path, async_sharded_save=True, async_strategy="nvrx")
        request.add_finalize_fn(lambda: finalized.append(sk.read(tmp_path)["w"].tolist()))
        queue.schedule_async_request(request)
        weight.zero_()
        queue.maybe_finalize_async_calls(blocking=True)
        queue.close()
        return finalized

    assert alone(job) == [[0, 1, 2, 3]]


@pytest.mark.before(megatron="0.17")
def test_every_exported_name_is_one_of_megatrons_and_no_other_is_public():
    root = Path(dist_checkpointing.__file__).parent
    real = Path(importlib.util.find_spec("megatron.core").submodule_search_locations[0], "dist_checkpointing")
    for file in root.rglob("[!_]*.py"):
        relative = file.relative_to(root)
        module = importlib.import_module(".".join([dist_checkpointing.__name__, *relative.with_suffix("").parts]))
        assert set(module.__all__) == public_names(file) <= public_names(real / relative), relative


def public_names(file):
    return set(re.findall(r"^(?:def |class |(?=\w+ = ))([a-zA-Z]\w*)", file.read_text(), re.MULTILINE))
