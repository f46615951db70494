"""Runs of the Hugging Face Trainer and of TRL's, with the mixin or without, in one process or as a job's ranks."""

import contextlib
import os
from dataclasses import dataclass

import datasets
import hf_models
import peft
import ranks
import storage_faults
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl.trainer.sft_trainer
from accelerate import DistributedType
from accelerate.state import AcceleratorState

from shardkeep.integrations.transformers import ShardkeepMixin

datasets.disable_progress_bars()
SAMPLES = 48


@dataclass
class Result:
    """`losses` are by step, and `seen` has the samples that this rank trained on, in order."""

    losses: dict
    weights: dict
    seen: list
    state: transformers.TrainerState


def job(world_size, function, *args):
    return ranks.Job(world_size, _as_rank, function, args, preload=("trainer_runs",))


def on_ranks(world_size, function, *args):
    return ranks.run_ranks(world_size, _as_rank, function, args, preload=("trainer_runs",))


def _as_rank(rank, function, args):
    ranks.as_under_torchrun(rank)
    return function(*args)


def model_of(kind, seed=0):
    options = {"attention_dropout": 0.1} if kind.endswith("dropout") else {}
    model = hf_models.tiny("qwen3_moe" if kind.startswith("moe") else "llama", **options)
    if kind.startswith("lora"):
        torch.manual_seed(seed)
        whole = [] if kind == "lora alone" else ["norm"]
        return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", modules_to_save=whole))
    return hf_models.randomized(model, seed).train()


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(96)}, "0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")


def data(count=SAMPLES):
    """The first token of a sample is its number."""
    rows = torch.randint(2, 96, (count, 8), generator=torch.Generator().manual_seed(count))
    rows[:, 0] = torch.arange(count)
    return datasets.Dataset.from_dict({"input_ids": rows.tolist(), "labels": rows.tolist()})


@contextlib.contextmanager
def _fsdp_on_cpu():
    """Accelerate takes its FSDP plugin only on accelerators. Nothing else of it needs one."""
    original = AcceleratorState.__init__

    def initialize(state, *args, fsdp_plugin=None, **options):
        original(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = initialize
    try:
        yield
    finally:
        AcceleratorState.__init__ = original


def build(folder, kind="dense", *, stock=False, sft=False, base=None, seed=0, batch=4, attributes=None, **changes):
    """`batch` is the global one. `changes` are training arguments, or `callbacks` and `train_dataset`."""
    seen, world_size = [], dist.get_world_size() if dist.is_initialized() else 1
    base = base or (trl.SFTTrainer if sft else transformers.Trainer)

    def training_step(self, model, inputs, *args):
        seen.extend(inputs["input_ids"][:, 0].tolist())
        return base.training_step(self, model, inputs, *args)

    members = {"training_step": training_step, "seen": seen, **(attributes or {})}
    cls = type("Trainer", (base,) if stock else (ShardkeepMixin, base), members)
    given = {"callbacks": changes.pop("callbacks", None), "train_dataset": changes.pop("train_dataset", data())}
    settings = {"max_steps": 8, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "warmup_steps": 1}
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "bf16": False, "optim": "adamw_torch"}
    settings["per_device_train_batch_size"] = batch // world_size // changes.get("gradient_accumulation_steps", 1)
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    with _fsdp_on_cpu():
        args = (trl.SFTConfig if sft else transformers.TrainingArguments)(str(folder), **settings | changes)
        trainer = cls(
            model=model_of(kind, seed), args=args, eval_dataset=data(4), processing_class=tokenizer(), **given
        )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def result_of(trainer):
    losses = {line["step"]: line["loss"] for line in trainer.state.log_history if "loss" in line}
    weights = {name: hf_models.whole(each).clone() for name, each in trainer.model.state_dict().items()}
    return Result(losses, weights, trainer.seen, trainer.state)


def train(folder, kind="dense", *, resume=None, stop=None, killed_in=None, **options):
    """`stop` ends the run after that step. With `killed_in`, the last rank dies as it writes that step's tensors."""
    trainer = build(folder, kind, **options)
    if stop:
        trainer.add_callback(StopAt(stop))

    def is_fatal(call):
        return call.name == "pwrite" and f"checkpoint-{killed_in}/" in call.path and "/rank-" in call.path

    is_last = killed_in and trainer.args.process_index == trainer.args.world_size - 1
    with (
        storage_faults.injecting(folder, 0, storage_faults.kill, among=is_fatal)
        if is_last
        else contextlib.nullcontext()
    ):
        trainer.train(resume)
    return result_of(trainer)


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def steps_in(folder):
    return sorted(int(each.name.removeprefix("checkpoint-")) for each in folder.glob("checkpoint-*"))
