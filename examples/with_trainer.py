"""Fine-tune SmolLM2 with TRL's SFTTrainer. Kill it at any time and start it again, on any number of ranks.

    pip install 'shardkeep[transformers]' trl
    python examples/with_trainer.py book.txt run
    torchrun --nproc-per-node 2 examples/with_trainer.py book.txt run

Each line of the text is a sample. `run` gets the checkpoints, and at the end the model.
"""

import argparse
import os
from pathlib import Path

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from shardkeep.integrations.transformers import ShardkeepMixin


class Trainer(ShardkeepMixin, SFTTrainer): ...


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--batch", type=int, default=4, help="the samples of a step, over all ranks")
    options = parser.parse_args()
    lines = [line for line in options.text.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    args = SFTConfig(
        options.output,
        max_steps=options.steps,
        save_steps=options.save_every,
        save_total_limit=2,
        per_device_train_batch_size=options.batch // int(os.environ.get("WORLD_SIZE", 1)),
        max_length=64,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
    )
    trainer = Trainer(model=options.model, args=args, train_dataset=Dataset.from_dict({"text": lines}))
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()


if __name__ == "__main__":
    main()
