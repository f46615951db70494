"""Two FSDP2 ranks train and publish each step. A separate process pulls each version, and generates with it.

    python examples/publish.py policy
    python examples/publish.py tcp://127.0.0.1:7600

As in on-policy reinforcement learning, the trainer learns from what was generated with its last version. The two sides
compare their logits at each version. This runs on the CPU, and the text goes back through a queue.
"""

import argparse
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import shardkeep as sk

RANKS = 2
PROMPT = torch.arange(4, 10)[None]


def train(rank, options, rendezvous, samples):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    with sk.Publisher(options.address) as publisher:  # on GPUs, add dtype=torch.bfloat16
        for step in range(options.steps):
            publisher.publish(step, {"model": model})
            version, tokens, logits = samples[rank].get(timeout=300)
            output = model(torch.tensor(tokens), labels=torch.tensor(tokens))
            assert version == step and output.logits[0, -1].tolist() == logits, f"version {version} has other logits"
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0:
                print(f"version {version}: generated {tokens[0][PROMPT.shape[1] :]}, with equal logits", flush=True)
    dist.destroy_process_group()


def generate(options, samples):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.float32).eval()
    with sk.Subscriber(options.address) as subscriber, torch.no_grad():
        for _ in range(options.steps):
            version = subscriber.pull({"model": model})
            tokens = model.generate(PROMPT, max_new_tokens=4, do_sample=True, pad_token_id=0)
            for queue in samples:
                queue.put((version, tokens.tolist(), model(tokens).logits[0, -1].tolist()))


def run(number, options, rendezvous, samples):
    torch.set_num_threads(1)
    train(number, options, rendezvous, samples) if number < RANKS else generate(options, samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("address", help="a new directory, a bucket's URL, or tcp://host:port")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    samples = [multiprocessing.get_context("forkserver").Queue() for _ in range(RANKS)]
    multiprocessing.set_forkserver_preload(["__main__", "transformers.modeling_utils"])
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.start_processes(
            run, (options, f"{folder}/store", samples), RANKS + 1, start_method="forkserver"
        )


if __name__ == "__main__":
    main()
