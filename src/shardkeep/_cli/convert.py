"""`shardkeep convert`."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from shardkeep._cli import output
from shardkeep._cli.options import Json
from shardkeep._cli.output import Status, Style, Styled, counted, say, size


def convert(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...", help="The checkpoint, or its directories from several nodes.", show_default=False
        ),
    ],
    target: Annotated[str, typer.Argument(metavar="DST", help="A new or empty directory.", show_default=False)],
    to: Annotated[
        str, typer.Option("--to", metavar="FORMAT", help="shardkeep, dcp, megatron or hf.", show_default=False)
    ],
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="The subtree to convert. Default: all, or 'model' for hf."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="Cast floating-point tensors, as to bfloat16.")
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option("--max-shard-size", metavar="SIZE", help="For hf, the size of a file. Default: 5GB.")
    ] = None,
    as_json: Json = False,
) -> Status:
    """Write a checkpoint in another format.

    SRC is a shardkeep, DCP, Megatron or Hugging Face checkpoint, or a torch.save file. DST appears whole or not at
    all. Llama, Mistral, Qwen2 and Qwen3 models are mapped between Megatron's GPT and Hugging Face.

    \b
    Examples:
      shardkeep convert ckpt export --to hf --dtype bfloat16 --max-shard-size 2GB
      shardkeep convert run/iter_0000042 export --to hf
      shardkeep convert Qwen3-8B start --to megatron
      shardkeep convert old-dcp ckpt --to shardkeep

    Exit status: 0 DST is written, 1 SRC is damaged, 2 bad usage or cannot be converted.
    """
    started = time.monotonic()
    with output.transferring("Converting") as meter:
        from shardkeep._convert.converting import convert_with_meter

        source = sources[0] if len(sources) == 1 else sources
        report = convert_with_meter(source, target, to, key, dtype, max_shard_size, None, meter)
    if as_json:
        output.print_json(report)
    else:
        wrote = f"{counted(report.tensors, 'tensor')}, {size(report.bytes)}"
        say(Styled("OK", Style.GOOD), f": wrote {wrote}, to {report.path} in {time.monotonic() - started:.1f} s.")
    return Status.FINE
