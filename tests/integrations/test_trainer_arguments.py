"""The Trainer's arguments and callbacks do with the mixin what they do without it."""

import inspect
import json
import os
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("trl")

import hf_models
import peft
import storage_faults
import torch
import transformers
from object_store import s3, seaweed  # noqa: F401
from trainer_runs import StopAt, build, model_of, on_ranks, result_of, steps_in, train
from transformers.integrations import integration_utils

import shardkeep as sk
from shardkeep.integrations import _trainer_checks as checks
from shardkeep.integrations.transformers import ShardkeepMixin

#: The metric at steps 1 to 8.
SCORES = [5, 4, 1, 3, 2, 6, 7, 8]
BEST = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "score"}
BEST |= {"greater_is_better": False, "load_best_model_at_end": True}


def evaluate(self, *args, **options):
    metrics = {"eval_score": SCORES[self.state.global_step - 1]}
    self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
    return metrics


def scored(**attributes):
    return {"attributes": {"evaluate": evaluate, **attributes}}


class Listing(transformers.TrainerCallback):
    def __init__(self):
        self.found = []

    def on_save(self, args, state, control, **_):
        assert sk.exists(Path(args.output_dir, f"checkpoint-{state.global_step}"))
        self.found.append(steps_in(Path(args.output_dir)))


@pytest.mark.parametrize("limit", [None, 1, 2, 3])
@pytest.mark.parametrize("best", [{}, BEST, BEST | {"save_steps": 2}, BEST | {"save_strategy": "best"}])
def test_the_same_steps_stay_and_the_same_model_is_left(tmp_path, limit, best):
    def run(name, **options):
        listing = Listing()
        result = train(tmp_path / name, save_total_limit=limit, callbacks=[listing], **scored(), **best, **options)
        return result, [*listing.found, steps_in(tmp_path / name)], Path(result.state.best_model_checkpoint or "").name

    (ours, *steps), (theirs, *their_steps) = run("ours"), run("stock", stock=True)
    assert steps == their_steps
    assert not hf_models.differences(ours.weights, theirs.weights)


@pytest.mark.parametrize("kind", ["dense", "lora"])
def test_early_stopping_and_the_best_model_survive_a_resume_in_a_moved_folder(tmp_path, kind):
    def run(name, **options):
        stopping = [transformers.EarlyStoppingCallback(3)]
        options |= {"restore_callback_states_from_checkpoint": True, "save_total_limit": 2}
        return train(tmp_path / name, kind, callbacks=stopping, **scored(), **BEST, **options)

    run("old", stop=5)
    (tmp_path / "old").rename(tmp_path / "new")
    ours, theirs = run("new", resume=True, seed=1), run("stock", stock=True)
    assert ours.state.global_step == theirs.state.global_step == 6
    assert ours.state.best_model_checkpoint == str(tmp_path / "new/checkpoint-3")
    assert not hf_models.differences(ours.weights, theirs.weights)


def test_an_earlier_run_in_the_folder_does_not_push_out_the_best_step(tmp_path):
    train(tmp_path, save_total_limit=2, **scored(), **BEST)
    with mock.patch(f"{__name__}.SCORES", [9, 10, 11, 12, 13, 14, 15, 16]):
        train(tmp_path, save_total_limit=2, **scored(), **BEST)
    assert steps_in(tmp_path) == [1, 8]


def test_training_goes_on_during_a_save_unless_a_callback_may_read_it(tmp_path, caplog):
    next_step = threading.Event()

    class Watching(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                next_step.set()

    def hold(call, proceed):
        assert next_step.wait(30)
        return proceed()

    with storage_faults.injecting(tmp_path, 0, hold, among=lambda call: call.name == "pwrite") as held:
        train(tmp_path, callbacks=[Watching()])
    assert held and "waits" not in caplog.text
    train(tmp_path / "other", callbacks=[Listing()])
    assert "since Listing.on_save may read" in caplog.text


def test_which_of_the_callbacks_of_transformers_read_a_checkpoint():
    for name, setting in checks.UPLOAD_SETTINGS.items():
        cls = getattr(integration_utils, name)
        assert setting in inspect.getsource(cls.on_save), f"{name}.on_save no longer looks at {setting}"
    wandb = object.__new__(integration_utils.WandbCallback)
    for mode in integration_utils.WandbLogModel:
        wandb._log_model = mode
        assert checks.reads_checkpoint(wandb) == (mode.value == "checkpoint")


def test_save_only_model(tmp_path, caplog):
    train(tmp_path, save_only_model=True, stop=4)
    assert set(sk.read(tmp_path / "checkpoint-4")) == {"model", "position"}
    assert len(train(tmp_path, resume=True).seen) == 16 and "only the model" in caplog.text


def test_with_peft_only_the_adapters_are_saved(tmp_path):
    trainer = build(tmp_path, "lora", max_steps=2)
    trainer.train()
    saved = sk.read(tmp_path / "checkpoint-2")
    trained = {name for name, each in trainer.model.named_parameters() if each.requires_grad}
    assert set(saved["model"]) == trained and len(saved["optimizer"]["state"]) == len(trained)
    sk.convert(tmp_path / "checkpoint-2", tmp_path / "adapter", to="peft")
    opened = peft.PeftModel.from_pretrained(hf_models.tiny("llama"), tmp_path / "adapter")
    assert torch.equal(hf_models.logits(opened), hf_models.logits(trainer.model.eval()))


def test_a_checkpoint_converts_to_a_model_with_its_tokenizer(tmp_path):
    result = train(tmp_path, "moe", max_steps=2)
    sk.convert(tmp_path / "checkpoint-2", tmp_path / "model", to="hf")
    assert not hf_models.differences(hf_models.opened(tmp_path / "model").state_dict(), result.weights)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").eos_token == "1"


@pytest.mark.parametrize("kind", ["moe", "lora", "lora, and a second adapter"])
def test_save_model_under_fsdp_writes_beside_the_checkpoints(tmp_path, kind):
    def run():
        trainer = build(tmp_path, kind, max_steps=2, fsdp=True, fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"})
        if "second" in kind:
            trainer.model.add_adapter("other", peft.LoraConfig(r=1))
        trainer.train()
        (tmp_path / "model-00001-of-00002.safetensors").touch()
        trainer.save_model()
        trainer.save_model()
        return result_of(trainer).weights

    weights, _ = on_ranks(2, run)
    if kind == "moe":
        opened = hf_models.opened(tmp_path)
        assert not list(tmp_path.glob("*-of-*"))
    else:
        opened = peft.PeftModel.from_pretrained(hf_models.tiny("llama"), tmp_path)
        if "second" in kind:
            opened.load_adapter(tmp_path / "other", "other")
    assert not hf_models.differences(opened.state_dict(), weights)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token == "1"
    assert sk.exists(tmp_path / "checkpoint-2") and not list(tmp_path.glob(".*"))


def test_save_model_on_rank_0_alone_under_ddp(tmp_path):
    def run():
        trainer = build(tmp_path, max_steps=2)
        trainer.train()
        if trainer.is_world_process_zero():
            trainer.save_model()
        return result_of(trainer).weights

    weights, _ = on_ranks(2, run)
    assert not hf_models.differences(hf_models.opened(tmp_path).state_dict(), weights)


def test_a_bucket_with_a_local_tier_and_replicas(tmp_path, s3):  # noqa: F811
    url = s3.url("run")

    def run(disks, **options):
        local = tmp_path / disks / os.environ["RANK"]
        chosen = {"root": url, "local_dir": local, "replicas": 2, "upload_every": 4, "local_keep_last": 1}
        return train(
            tmp_path / "out", save_total_limit=2, fsdp=True, **scored(checkpoint_options=chosen), **BEST, **options
        )

    on_ranks(2, lambda: run("lost", stop=5))
    ours, _ = on_ranks(2, lambda: run("new", resume=True, seed=1))
    assert ours.state.best_model_checkpoint == s3.url("run/checkpoint-3") and len(ours.seen) == 6
    theirs = train(tmp_path / "stock", stock=True, **scored(), **BEST)
    torch.testing.assert_close(ours.weights, theirs.weights, atol=1e-3, rtol=0)
    assert not steps_in(tmp_path / "out")
    assert {key.split("/")[1] for key in s3.keys("run/checkpoint-")} == {"checkpoint-3", "checkpoint-8"}


def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path):
    class Preempted(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2 and args.process_index == 1:
                signal.raise_signal(signal.SIGTERM)

    options = {"attributes": {"checkpoint_options": {"preemption": True}}, "max_steps": 2000, "save_steps": 1000}
    steps = {
        each.state.global_step for each in on_ranks(2, lambda: train(tmp_path, callbacks=[Preempted()], **options))
    }
    assert steps_in(tmp_path) == list(steps) and max(steps) < 1000


def test_the_files_of_a_subclass_commit_with_the_step(tmp_path):
    class Counting(transformers.Trainer):
        """Keeps a file of its own, as TRL's GRPOTrainer does."""

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}", "own.json").write_text("7")

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.found = json.loads(Path(checkpoint, "own.json").read_text())

    train(tmp_path, base=Counting, stop=2)
    trainer = build(tmp_path, base=Counting, callbacks=[StopAt(3)])
    trainer.train(True)
    assert trainer.found == 7 and {"own.json", "trainer_state.json"} <= set(sk.inspect(tmp_path / "checkpoint-2").files)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"push_to_hub": True}, "hub_strategy='end'"),
        ({"attributes": {"checkpoint_options": {"keep_lats": 1}}}, "'keep_lats'"),
        ({"attributes": {"checkpoint_options": {"name": "{step}"}}}, "cannot set 'name'"),
        ({"attributes": {"checkpoint_options": "fast"}}, "must be a dict"),
    ],
)
def test_what_cannot_be_served_is_refused_when_the_trainer_is_built(tmp_path, options, message):
    with pytest.raises(sk.CheckpointError, match=message):
        build(tmp_path, **options)


def test_deepspeed_a_url_and_the_wrong_order_of_bases_are_refused(tmp_path):
    class Trainer(ShardkeepMixin, transformers.Trainer): ...

    for name, value, message in ("deepspeed", "zero.json", "DeepSpeed"), ("output_dir", "s3://bucket/run", "'root'"):
        args = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
        setattr(args, name, value)
        with pytest.raises(sk.CheckpointError, match=message):
            Trainer(model_of("dense"), args)
    with pytest.raises(TypeError, match="before the Trainer"):
        type("Backwards", (transformers.Trainer, ShardkeepMixin), {})


@pytest.mark.parametrize("name", checks.METHODS)
def test_a_method_that_has_moved_fails_at_the_start(tmp_path, name):
    checks.check_release()
    moved = mock.patch.object(transformers.Trainer, name, lambda self, other: None)
    with moved, pytest.raises(sk.CheckpointError, match=f"Trainer.{name} is gone"):
        build(tmp_path)


def test_an_unknown_release_fails_at_the_start(tmp_path):
    with mock.patch.object(checks.transformers, "__version__", "6.0.0"), pytest.raises(sk.CheckpointError, match="6.0"):
        build(tmp_path)


def test_a_run_that_stops_early_keeps_its_last_step_and_the_stock_ones(tmp_path):
    train(tmp_path, stock=True, stop=2, **scored(), **BEST)  # a resumed run keeps the intervals of its checkpoint
    train(tmp_path, resume=True, stop=6, save_total_limit=1, **scored(), **BEST)
    assert steps_in(tmp_path) == [1, 2, 3, 6]


@pytest.mark.parametrize("name", ["_save", "_load_from_checkpoint", "_save_optimizer_and_scheduler", "save_model"])
def test_a_class_whose_own_state_would_be_lost_is_refused(tmp_path, name):
    with pytest.raises(sk.CheckpointError, match=f"Own, since a checkpoint would go without its {name}"):
        build(tmp_path, base=type("Own", (transformers.Trainer,), {name: lambda self: None}))


class Wrapper(torch.nn.Module):
    def __init__(self, *models):
        super().__init__()
        self.models = torch.nn.ModuleList(models)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, input_ids, labels, **_):
        self.calls += 1
        return {"loss": sum(each(input_ids=input_ids, labels=labels).loss for each in self.models)}


@pytest.mark.parametrize("kinds", [["lora"], ["dense", "dense"]])
def test_a_module_around_models_and_an_optimizer_of_all_its_parameters(tmp_path, kinds):
    def run(name, seed=0, **options):
        trainer = build(tmp_path / name, data_seed=0, **options)  # or the order of the data follows the model's seed
        trainer.model = trainer.model_wrapped = Wrapper(*(model_of(kind, seed) for kind in kinds))
        trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
        trainer.train(name == "run")
        return result_of(trainer).weights

    run("run", callbacks=[StopAt(4)])
    assert not hf_models.differences(run("run", seed=1), run("stock", stock=True, save_strategy="no"))
