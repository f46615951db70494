"""`shardkeep convert`."""

from __future__ import annotations

import shlex
from typing import Annotated, Any, cast

import typer

from shardkeep._cli import output, progress
from shardkeep._cli.options import DryRun, Json, Sources, argument
from shardkeep._cli.output import Status, counted, say_ok
from shardkeep._errors import size


def convert(
    sources: Sources,
    target: Annotated[str, argument("DST", "A new or empty directory, or with --overwrite a checkpoint.")],
    to: Annotated[
        str, typer.Option("--to", metavar="FORMAT", help="shardkeep, dcp, megatron, hf or peft.", show_default=False)
    ],
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="The subtree or submodule. Default: all, or 'model' for hf."),
    ] = None,
    drop: Annotated[
        list[str] | None, typer.Option("--drop", metavar="GLOB", help="Leave these keys out. May be repeated.")
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Option(
            "--files", metavar="PATH", help="A folder with the config and tokenizer, or a file to add. May be repeated."
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="Cast floating-point tensors, as to bfloat16.")
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option("--max-shard-size", metavar="SIZE", help="For hf, the size of a file. Default: 5GB.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint at DST, unless other files lie with it.")
    ] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> Status:
    """Write a checkpoint in another format.

    SRC is a shardkeep, DCP, Megatron, DeepSpeed, verl, torch-checkpointing or Hugging Face checkpoint, or a torch.save
    file. DST appears whole or not at all. Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE and DeepSeek-V3 models are
    mapped between Megatron's GPT and Hugging Face.

    \b
    Examples:
      shardkeep convert ckpt export --to hf --dtype bfloat16 --max-shard-size 2GB
      shardkeep convert last.ckpt export --to hf --key state_dict.net --files base-model
      shardkeep convert run/iter_0000042 export --to hf
      shardkeep convert Qwen3-8B start --to megatron
      shardkeep convert old-dcp ckpt --to shardkeep

    Exit status: 0 DST is written, 1 SRC is damaged, 2 bad usage or cannot run.
    """
    with progress.showing("Converting") as meter:
        from shardkeep._formats.foreign import local_files
        from shardkeep._tools.convert import convert as convert_checkpoint

        source = sources[0] if len(sources) == 1 else sources
        report = convert_checkpoint(
            source,
            target,
            to=cast(Any, to),
            key=key,
            drop=drop or (),
            dtype=dtype,
            files={name: path for each in files or () for name, path in local_files(each).items()},
            max_shard_size=max_shard_size,
            overwrite=overwrite,
            dry_run=dry_run,
        )
    if as_json:
        output.print_json(report, dry_run=dry_run)
    elif dry_run:
        for name in report.replaced:
            output.say(f"  {name}")
        output.say(f"Would write {report.path}, and remove {counted(len(report.replaced), 'file')} there.")
    else:
        say_ok(f"wrote {counted(report.tensors, 'tensor')}, {size(report.bytes)}, to {report.path} in {meter.took}.")
        if report.flags:
            output.say("Give Megatron all of these flags, since --use-checkpoint-args does not restore the rest:")
            output.say("  " + shlex.join(["--load", report.path, "--use-checkpoint-args", *report.flags]))
    return Status.FINE
