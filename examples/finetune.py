"""Fine-tune a Hugging Face language model on a text file with FSDP2, and resume on any number of ranks.

    pip install transformers
    torchrun --standalone --nproc-per-node 2 examples/finetune.py notes.txt ckpt --steps 20
    torchrun --standalone --nproc-per-node 3 examples/finetune.py notes.txt ckpt --steps 40

The model is built on the meta device, so each rank only ever holds and reads its own part. The second run finds the
checkpoint and takes everything from it, also the tokenizer and the model's configuration, so it needs no model hub.
Each run ends by exporting a folder that `from_pretrained` opens. Each rank uses a GPU if there are any, or the CPU.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardkeep as sk


class UsageError(Exception):
    pass


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file to train on")
    add("checkpoint", type=Path, help="the directory to save to, and to resume from if it holds a checkpoint")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder to start from (%(default)s)")
    add("--export", type=Path, help="the folder for the trained model (the checkpoint's name with -hf added)")
    add("--steps", type=positive, default=20, help="the step to stop at (%(default)s)")
    add("--save-every", type=positive, default=10, help="steps between saves (%(default)s)")
    add("--batch", type=positive, default=6, help="sequences a step, over all ranks (%(default)s)")
    add("--length", type=positive, default=64, help="tokens a sequence (%(default)s)")
    add("--lr", type=float, default=5e-5, help="learning rate; a resumed run keeps the saved one (%(default)s)")
    return parser.parse_args(argv)


def say(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def files_of(checkpoint):
    """The tokenizer and the configuration that a checkpoint or a model's folder has."""
    files = sk.inspect(checkpoint).files
    if "config.json" not in files:
        raise UsageError(f"{checkpoint} has no config.json. Give a model's folder, or what this script has saved.")
    return files


def base_folder(model):
    wanted = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
    return model if os.path.isdir(model) else snapshot_download(model, allow_patterns=wanted, ignore_patterns="*/*")


def shard(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    half = device.type == "cuda" and torch.cuda.is_bf16_supported()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if half else None, reduce_dtype=torch.float32)
    blocks = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
        module.set_force_sum_reduction_for_comms(device.type == "cpu")  # in torch 2.8, Gloo's average is a sum


def train_step(model, optimizer, windows, step, batch_size, device):
    """The batch depends on the step alone, so a run takes the same course on any number of ranks."""
    starts = torch.randint(len(windows), (batch_size,), generator=torch.Generator().manual_seed(step))
    batch = windows[starts[dist.get_rank() :: dist.get_world_size()]].to(device)
    logits = model(batch[:, :-1], use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())
    share = loss * len(batch) / batch_size
    (share * dist.get_world_size()).backward()  # FSDP averages over ranks, whose shares of the batch may differ
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    total = share.detach()
    dist.all_reduce(total)
    return total.item()


def save(state, checkpoint, files):
    report = sk.save(state, checkpoint, files=files, overwrite=True)
    seconds = sum(report.seconds.values())
    say(f"saved step {state['step']} to {checkpoint}: {report.bytes / 2**20:,.0f} MiB in {seconds:.1f} s")


def finetune(args, device):
    if args.batch < dist.get_world_size():
        raise UsageError(f"--batch is {args.batch}, but each of the {dist.get_world_size()} ranks needs a sequence.")
    try:
        text = args.text.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read {args.text} as UTF-8 text: {error}") from error

    resumes = sk.exists(args.checkpoint)
    source = args.checkpoint if resumes else base_folder(args.model)
    folder = Path(files_of(source)["config.json"]).parent
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) <= args.length:
        raise UsageError(f"{args.text} has {len(tokens)} tokens. Give a longer text, or a --length below that.")
    windows = tokens.unfold(0, args.length + 1, 1)

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    shard(model.train(), device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    state = {"model": model, "optimizer": optimizer, "rng": sk.RNG(), "step": 0}
    report = sk.load(state if resumes else model, source, device=device)
    say(f"loaded step {state['step']} from {source} in {sum(report.seconds.values()):.1f} s")
    say(f"training to step {args.steps} on {len(tokens):,} tokens, world size {dist.get_world_size()}, {device.type}")

    for step in range(state["step"] + 1, args.steps + 1):
        say(f"step {step} loss {train_step(model, optimizer, windows, step, args.batch, device):.5f}")
        state["step"] = step
        if step % args.save_every == 0 or step == args.steps:
            save(state, args.checkpoint, files_of(source))
            source = args.checkpoint

    target = args.export or f"{args.checkpoint}-hf"
    sk.export(model, target, to="hf", files=files_of(source), overwrite=True)
    say(f"exported to {target}")


def main():
    args = parse_arguments()
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"Start this with torchrun: torchrun --standalone --nproc-per-node 2 {' '.join(sys.argv)}")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            sys.exit("There are more ranks than GPUs. Start fewer, or set CUDA_VISIBLE_DEVICES= to use the CPU.")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        finetune(args, device)
    except (UsageError, sk.CheckpointError) as error:
        sys.exit(f"Error: {error}")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
