"""Load and export a tiny model of each causal-LM type of the installed transformers, against its own functions.

    PYTHONPATH=tests/support python tests/support/hf_sweep.py [TYPE ...]

It fails if any type is silently wrong, or if under 95% of those that build are bit-equal both ways.
"""

import collections
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import hf_models
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shardkeep as sk


def outcome(model_type, folder):
    try:
        hf_models.tiny(model_type).save_pretrained(folder / "theirs")
        # `from_pretrained` resets an element of Zaya's that training never changes, and that we have made random.
        if model_type == "zaya":
            hf_models.opened(folder / "theirs").save_pretrained(folder / "theirs")
        hf_models.AutoModelForCausalLM.from_pretrained(folder / "theirs")
        hf_models.on_meta(folder / "theirs")
    except Exception as error:
        return "not built", repr(error)
    try:
        found = hf_models.round_trip(folder)
    except sk.StateError as error:
        return "refused", str(error)
    except sk.CheckpointError as error:
        return "FAILED", str(error)
    return ("WRONG", str(found)) if found else ("equal", "")


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("shardkeep").addFilter(lambda record: "tokenizer" not in record.getMessage())
    counts = collections.Counter()
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            kind, detail = outcome(model_type, Path(folder))
        counts[kind] += 1
        if detail:
            print(f"{model_type}: {kind}: {' '.join(detail.split())[:400]}", flush=True)
    print(dict(counts))
    built = counts.total() - counts["not built"]
    sys.exit(bool(counts["WRONG"] or counts["FAILED"] or counts["equal"] < 0.95 * built))


if __name__ == "__main__":
    main()
