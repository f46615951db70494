"""examples/finetune.py, on a tiny Llama and a tokenizer that are built here."""

import contextlib
import io
import os
import re
import runpy
import shutil
import sys

import pytest
import torch
from folders import ROOT
from ranks import run_ranks
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import shardkeep as sk

EXAMPLE = ROOT / "examples" / "finetune.py"
WORDS = "save on any layout and then load the same bits somewhere else".split()  # noqa: SIM905
BATCH, LENGTH, LR = 3, 8, 0.01


def build_model(folder):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", *WORDS])}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, unk_token="?").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS) + 1, tie_word_embeddings=True, **sizes))
    model.save_pretrained(folder)
    return model


def unbroken_losses(model, tokens, steps):
    """The same training in one process, with neither FSDP nor a checkpoint."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    for step in range(1, steps + 1):
        starts = torch.randint(len(tokens) - LENGTH, (BATCH,), generator=torch.Generator().manual_seed(step))
        batch = torch.tensor([tokens[at : at + LENGTH + 1] for at in starts])
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield step, loss.item()


def finetune(world_size, *args):
    """Run the script in the environment that torchrun gives it, and give the losses that it prints."""
    argv = [str(EXAMPLE), *map(str, args), f"--batch={BATCH}", f"--length={LENGTH}"]

    def script(rank):
        os.environ.update(LOCAL_RANK=str(rank), TORCHELASTIC_USE_AGENT_STORE="True")
        os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
        sys.argv = argv
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(argv[0], run_name="__main__")
        return printed.getvalue()

    printed = run_ranks(world_size, script, init=False)[0]
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", printed)}


def test_it_resumes_at_another_world_size_from_the_checkpoint_alone(tmp_path):
    hub, text, checkpoint = tmp_path / "model", tmp_path / "text.txt", tmp_path / "ckpt"
    text.write_text(" ".join(WORDS * 10))
    expected = dict(unbroken_losses(model := build_model(hub), list(range(1, len(WORDS) + 1)) * 10, 6))

    first = finetune(2, text, checkpoint, "--model", hub, "--steps", 3, "--lr", LR)
    shutil.rmtree(hub)
    second = finetune(1, text, checkpoint, "--model", hub, "--steps", 6, "--save-every", 2)

    assert (list(first), list(second)) == ([1, 2, 3], [4, 5, 6])
    assert first | second == pytest.approx(expected, abs=1e-4)
    assert {"config.json", "tokenizer.json"} <= set(sk.inspect(checkpoint).files)
    assert sk.read(checkpoint, keys="step") == {"step": 6}
    exported = LlamaForCausalLM.from_pretrained(tmp_path / "ckpt-hf")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=1e-3)
    assert PreTrainedTokenizerFast.from_pretrained(tmp_path / "ckpt-hf")("save on").input_ids == [1, 2]
