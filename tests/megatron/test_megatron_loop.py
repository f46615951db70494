"""Megatron-LM's own training loop saves and resumes through `install()`. The reference is that loop without it."""

import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from megatron_ranks import with_megatron
from ports import free_port

import shardkeep as sk

pytestmark = pytest.mark.megatron_loop

TRACKER = "latest_checkpointed_iteration.txt"
GPT = """
    --num-layers 2 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --max-position-embeddings 16 --swiglu
    --normalization RMSNorm --disable-bias-linear --position-embedding-type rope --untie-embeddings-and-output-weights
"""
TRAINING = """
    --seq-length 16 --vocab-size 255 --attention-dropout 0 --hidden-dropout 0 --micro-batch-size 1 --global-batch-size 4
    --train-iters 6 --lr 1e-2 --lr-decay-style constant --use-distributed-optimizer
"""
SAVING = "--save run --load run --save-interval 2 --dist-ckpt-optim-fully-reshardable"
MODES = {"sync": "", "async": "--async-save --use-persistent-ckpt-worker"}


def layout(tensor=1, pipeline=1):
    return f"--tensor-model-parallel-size {tensor} --pipeline-model-parallel-size {pipeline}"


def train(run, nodes, *flags, model=GPT, install=True, after_step=lambda iteration: None):
    """The losses of a job with a rank in each of the directories `nodes`, where `--save` and `--load` start."""
    import megatron_loop

    port, argv = free_port(), shlex.split(" ".join([model, TRAINING, *flags]))

    def checked(iteration):
        # With both flags, the loop of newer releases starts a process itself, to delete old iterations.
        prunes_in_a_process = {"--async-save", "--save-retain-interval"} <= set(argv)
        assert not (install and not prunes_in_a_process and psutil.Process().children())
        after_step(iteration)

    def job(rank):
        os.environ.update(MASTER_PORT=str(port), LOCAL_RANK=str(rank))
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8" if "--use-megatron-fsdp" in argv else "1"
        os.makedirs(nodes[rank], exist_ok=True)
        os.chdir(nodes[rank])
        if install:
            import shardkeep.megatron

            shardkeep.megatron.install()
        return megatron_loop.pretrain(argv, checked)

    return run(len(nodes), job, init=False)[-1]


def assert_unbroken(losses, unbroken, first, last=6, tolerance=2e-5):
    assert losses == pytest.approx({step: unbroken[step] for step in range(first, last + 1)}, abs=tolerance)


def iterations(root):
    return sorted(int(path.name[5:]) for path in root.glob("iter_*"))


@pytest.mark.parametrize("mode", MODES)
def test_a_resume_at_another_layout_gives_the_unbroken_losses(mode, tmp_path):
    def jobs(run):
        flags = SAVING, MODES[mode], "--exit-interval"
        return (
            train(run, [tmp_path] * 4, layout(2, 2), install=False),
            train(run, [tmp_path] * 4, layout(2, 2), *flags, "2"),
            train(run, [tmp_path] * 4, layout(2, 1), *flags, "4"),
            train(run, [tmp_path] * 2, layout(1, 2), *flags, "6"),
        )

    unbroken, *parts = with_megatron(jobs)
    for number, losses in enumerate(parts):
        assert_unbroken(losses, unbroken, 2 * number + 1, 2 * number + 2)
    assert (tmp_path / "run" / TRACKER).read_text() == "6"
    assert [sk.inspect(path).format for path in (tmp_path / "run").glob("iter_*")] == ["shardkeep"] * 3


@pytest.mark.parametrize("mode", MODES)
def test_private_disks_are_all_pruned_and_resume_in_another_order_with_a_new_node(mode, tmp_path):
    first, second, new = (tmp_path / name for name in "abc")
    flags = SAVING, MODES[mode], "--save-interval 1 --save-retain-interval 3"

    def jobs(run):
        unbroken = train(run, [tmp_path] * 4, layout(2, 2), install=False)
        train(run, [first, first, second, second], layout(2, 2), *flags, "--exit-interval 4", after_step=linger)
        kept = [iterations(node / "run") for node in (first, second)]
        return unbroken, kept, train(run, [new, second, second, first], layout(2, 1), *flags)

    def linger(iteration):
        time.sleep(0.2)  # for the threads that delete

    unbroken, kept, resumed = with_megatron(jobs)
    assert kept == [[3, 4]] * 2
    assert_unbroken(resumed, unbroken, 5)
    assert [(node / "run" / TRACKER).read_text() for node in (first, second, new)] == ["6"] * 3


def test_a_job_that_is_killed_while_it_announces_its_first_save_starts_again_on_all_ranks(tmp_path):
    nodes = [tmp_path / "a", tmp_path / "b"]
    flags = SAVING, MODES["async"]

    def killed_in(function):
        def arrange(iteration):
            from shardkeep.megatron._trackers import Tracking
            from shardkeep.megatron.dist_checkpointing.strategies.async_utils import _Task

            setattr({"finalize": _Task, "follow": Tracking}[function], function, kill)

        def kill(*_):
            while not list(Path("run/iter_0000002").glob("shardkeep-*.json")):
                time.sleep(0.01)
            dist.barrier()
            os._exit(9)

        return arrange

    def jobs(run):
        results = [train(run, [tmp_path] * 2, install=False)]
        for function in ("finalize", "follow"):
            with pytest.raises(AssertionError, match="ranks died"):
                train(run, nodes, *flags, after_step=killed_in(function))
            assert [(node / "run" / TRACKER).exists() for node in nodes] == [function == "follow", False]
            results.append(train(run, nodes[::-1], *flags))
            for node in nodes:
                shutil.rmtree(node)
        return results

    unbroken, never_announced, half_announced = with_megatron(jobs)
    assert_unbroken(never_announced, unbroken, 1)
    assert_unbroken(half_announced, unbroken, 3)


def test_a_node_with_another_run_or_a_tracker_that_was_set_back_is_refused_and_an_old_node_is_not(tmp_path):
    a, b, old, other = (tmp_path / name for name in ("a", "b", "old", "other"))

    def jobs(run):
        unbroken = train(run, [tmp_path] * 2, install=False)
        train(run, [other], SAVING, "--seed 5")
        train(run, [a, b], SAVING, "--exit-interval 2")
        shutil.copytree(b, old)
        train(run, [a, b], SAVING, "--exit-interval 4")
        with pytest.raises(AssertionError, match="one run on this node, at iter_0000004, and another on rank 2's"):
            train(run, [a, b, other, other], SAVING)
        assert [(node / "run" / TRACKER).read_text() for node in (a, b, other)] == ["4", "4", "6"]
        back = shutil.copytree(a, tmp_path / "back")
        (back / "run" / TRACKER).write_text("2")
        (back / "run/latest_train_state.pt").unlink(missing_ok=True)
        with pytest.raises(AssertionError, match="was set back to iter_0000002"):
            train(run, [back, b], SAVING)
        return unbroken, train(run, [old, old, a, b], SAVING)

    unbroken, resumed = with_megatron(jobs)
    assert_unbroken(resumed, unbroken, 5)


def test_a_new_node_gets_a_chosen_step_and_never_trains_without_the_checkpoints_args(tmp_path):
    first, new, newer = (tmp_path / name for name in "abc")
    saved_args = "--use-checkpoint-args --no-use-tokenizer-model-from-checkpoint-args"

    def jobs(run):
        unbroken = train(run, [first] * 2, SAVING, "--rotary-base 5")
        chosen = train(run, [new, first], SAVING, "--rotary-base 5 --ckpt-step 2 --save other")
        with pytest.raises(AssertionError, match="start the job again"):
            train(run, [first, newer], SAVING, saved_args, "--ckpt-step 4 --save other")
        return unbroken, chosen, train(run, [first, newer], SAVING, saved_args, "--ckpt-step 4 --save another")

    unbroken, chosen, again = with_megatron(jobs)
    assert_unbroken(chosen, unbroken, 3)
    assert_unbroken(again, unbroken, 5)


def test_a_run_moves_from_megatrons_format_to_ours_and_back(tmp_path):
    def jobs(run):
        unbroken = train(run, [tmp_path] * 2, SAVING, install=False)
        (tmp_path / "run" / TRACKER).write_text("2")
        (tmp_path / "run/latest_train_state.pt").unlink(missing_ok=True)
        ours = train(run, [tmp_path] * 2, layout(2), SAVING, "--exit-interval 4")
        command(tmp_path / "run/iter_0000004", tmp_path / "back")
        return unbroken, ours, train(run, [tmp_path] * 2, SAVING, "--load back --save later", install=False)

    unbroken, ours, theirs = with_megatron(jobs)
    assert_unbroken(ours, unbroken, 3, 4)
    assert_unbroken(theirs, unbroken, 5)


def command(source, target):
    arguments = [sys.executable, "-m", "shardkeep", "convert", source, target, "--to", "megatron"]
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True, timeout=60).stdout


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
if importlib.metadata.version("megatron-core").startswith("0.19."):
    LLAMA3["factor"] = 8.0  # That release's loop ignores --rope-scaling-factor, and uses this default.


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 16384}), ("qwen3", {"head_dim": 16})],
    ids=["llama", "qwen3"],
)
def test_a_converted_model_starts_with_the_printed_flags_at_the_loss_of_transformers(family, options, tmp_path):
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | options))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(tmp_path / "hf")
    flags = command(tmp_path / "hf", tmp_path / "a model").splitlines()[-1]

    def jobs(run):
        import megatron_loop

        tokens = torch.stack([megatron_loop.Tokens()[index] for index in range(4)])
        rest = "--train-iters 1 --no-use-tokenizer-model-from-checkpoint-args"
        return tokens.tolist(), [
            train(run, [tmp_path] * 2, layout(2), flags, rest, model="", install=each) for each in (1, 0)
        ]

    tokens, runs = with_megatron(jobs)
    tokens = torch.tensor(tokens)
    assert runs == [pytest.approx({1: model(tokens, labels=tokens).loss.item()}, abs=1e-5)] * 2


FSDP = """
    --use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params --ckpt-format fsdp_dtensor --bf16
    --grad-reduce-in-bf16 --save run --load run --save-interval 3
"""


# Before 0.17, the loop itself refuses `--async-save` with this format.
@pytest.mark.parametrize("mode", ["sync", pytest.param("async", marks=pytest.mark.since(megatron="0.17"))])
def test_megatron_fsdp_resumes_on_half_the_ranks_with_adams_state(mode, tmp_path):
    own, ours = tmp_path / "own", tmp_path / "ours"

    def jobs(run):
        results = []
        for node, flags in (own, [FSDP]), (ours, [FSDP, MODES[mode]]):
            train(run, [node] * 4, *flags, "--exit-interval 3", install=node is ours)
            shutil.copytree(node, f"{node}-copy")
            results.append(train(run, [node] * 2, *flags, install=node is ours))
        command(ours / "run/iter_0000003", tmp_path / "back/run")
        results.append(train(run, [tmp_path / "back"] * 2, FSDP, install=False))
        return *results, train(run, [f"{own}-copy"] * 2, FSDP), train(run, [tmp_path] * 4, FSDP, install=False)

    by_megatron, by_us, converted_back, from_megatrons, unbroken = with_megatron(jobs)
    assert by_us == converted_back == from_megatrons == by_megatron
    assert_unbroken(by_us, unbroken, 4, tolerance=5e-3)  # in bfloat16, sums depend on the number of ranks
    assert sk.inspect(ours / "run/iter_0000003").format == "shardkeep"
    with pytest.raises(sk.NotFoundError, match="it is a Megatron run.*iter_0000006"):  # its top has only the start
        sk.inspect(tmp_path / "back/run")


def test_an_msc_path_is_refused_before_the_first_step(tmp_path):
    def jobs(run):
        with pytest.raises(AssertionError, match="cannot serve an msc:// path"):
            train(run, [tmp_path], "--load run --save msc://profile/run --save-interval 5", after_step=sys.exit)

    with_megatron(jobs)
