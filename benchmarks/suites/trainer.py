"""The Hugging Face Trainer on one thread, with a Llama and AdamW of 1 GiB: the time that a checkpoint costs it."""

import os
import time

import torch
from harness import llama, machine
from harness.ranks import launch
from harness.suite import Ratio, Row, interleave
from harness.trials import remove

SIZE = 1 << 30
STEPS = 6  # in which a save ends
REPEATS = 5

_OPTIONS = {"shardkeep": {}, "shardkeep:overlap": {"overlap": True}, "stock": None}
ROWS = [
    Row("trainer-pause", tuple(_OPTIONS), (Ratio("stock", 5),)),
    Row("trainer-time-lost", tuple(_OPTIONS), (Ratio("stock", 5),)),
]


def measure(plan):
    return launch(1, _rank, plan)


def _stalled():
    return time.perf_counter() - time.thread_time()


def _rank(plan):
    """Time lost is the pause, and the further time for which the training thread does not run until the save has ended.

    The steps' own time varies by more than a save costs, so it is left out, and with it any contention for memory.
    """
    import transformers

    from shardkeep.integrations.transformers import ShardkeepMixin

    transformers.logging.set_verbosity_error()
    size = plan.scaled(SIZE)
    model = llama.on_meta(size // 6).float().to_empty(device="cpu")
    model.init_weights()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(model.config.vocab_size, (64, 16))]

    def turn(name):
        ends, pauses = [], []
        remove(plan.directory / name)

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step % STEPS == 1:
                    if _OPTIONS[name] is not None:
                        trainer._shardkeep.run.checkpointer.wait()
                    ends.append(_stalled())
                    os.sync()  # the stock Trainer leaves its files to the kernel
                    machine.recycle_memory(size * 13 // 10)
                    ends.append(_stalled())
                control.should_save = state.global_step in (1, 2 * STEPS + 1)  # the first warms up

        class Trainer(*([] if _OPTIONS[name] is None else [ShardkeepMixin]), transformers.Trainer):
            checkpoint_options = _OPTIONS[name]

            def _save_checkpoint(self, model, trial):
                started, running = time.perf_counter(), time.thread_time()
                super()._save_checkpoint(model, trial)
                pauses.append((time.perf_counter() - started, time.thread_time() - running))

        settings = {"max_steps": 3 * STEPS + 1, "save_total_limit": 1, "per_device_train_batch_size": 1}
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        args = transformers.TrainingArguments(str(plan.directory / name), **settings, **quiet)
        trainer = Trainer(model, args, train_dataset=rows, optimizers=(optimizer, None), callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        plain, saving = ends[4] - ends[3], ends[6] - ends[5]
        pause, running = pauses[-1]
        return {"trainer-pause": pause, "trainer-time-lost": max(running + saving - plain, pause)}

    return dict(interleave(plan, turn))
