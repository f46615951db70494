"""The flags of `shardkeep bench`, which are those of `mlpstorage checkpointing` and a few more."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shardkeep._cli.options import Json

_SEVERAL = ("--hosts", "-s", "--params", "-p")


def _option(names: str, metavar: str | None, text: str, **more: Any) -> Any:
    return typer.Option(*names.split(), metavar=metavar, help=text, **more)


@dataclass(kw_only=True)
class Flags:
    """The flags of `datasize` and `run`. Both take all of them, so one command line serves for either."""

    model: Annotated[
        str, _option("--model -m", "MODEL", "llama3-8b, llama3-70b, llama3-405b, llama3-1t, or a config.json.")
    ]
    processes: Annotated[
        int | None, _option("--num-processes -np", "N", "Ranks; fewer than the model's run a subset. Default: all.")
    ] = None
    hosts: Annotated[
        list[str] | None, _option("--hosts -s", "HOST...", "HOST or HOST:SLOTS, with commas or spaces between.")
    ] = None
    memory: Annotated[
        float | None, _option("--client-host-memory-in-gb -cm", "GIB", "The memory that each host may use.")
    ] = None
    folder: Annotated[
        str | None, _option("--checkpoint-folder -cf", "PATH", "A directory or URL. The model's name is appended.")
    ] = None
    results_dir: Annotated[
        str | None, _option("--results-dir -rd", "PATH", "Default: mlperf_storage_results in the temporary folder.")
    ] = None
    writes: Annotated[int, _option("--num-checkpoints-write -ncw", "N", "0 reads those of an earlier run.")] = 10
    reads: Annotated[
        int | None, _option("--num-checkpoints-read -ncr", "N", "Default: as many as are written, or else 10.")
    ] = None
    scale: Annotated[float, _option("--scale", "F", "Shrink the bytes, and keep tensors and ranks.")] = 1.0
    simulate: Annotated[bool, _option("--simulate", None, "Run the ranks as threads, with no pauses.")] = False
    cleanup: Annotated[bool, _option("--cleanup", None, "Remove the checkpoints at the end.")] = False
    timeout: Annotated[float, _option("--timeout", "SECONDS", "How long a rank may go without progress.")] = 120.0
    pause: Annotated[float, _option("--pause", "SECONDS", "The untimed wait before each checkpoint.")] = 5.0
    tp: Annotated[int | None, _option("--tp", "N", "Tensor-parallel size. Default: the model's, or 1.")] = None
    pp: Annotated[int | None, _option("--pp", "N", "Pipeline stages. Default: the model's, or 1.")] = None
    dp: Annotated[int | None, _option("--dp", "N", "Replicas. Default: the model's, or what -np leaves.")] = None
    zero: Annotated[int | None, _option("--zero", "STAGE", "1 or 2: one replica writes the weights. 3: all.")] = None
    what_if: Annotated[bool, _option("--what-if --dry-run", None, "Say what would run, and stop.")] = False
    as_json: Json = False
    mpi_bin: Annotated[str, _option("--mpi-bin", "PROGRAM", "What starts ranks on --hosts.")] = "mpirun"
    mpi_params: Annotated[str | None, _option("--mpi-params", "TEXT", "More arguments for it, in quotes.")] = None
    mpi_btl: Annotated[str | None, _option("--mpi-btl", "NAME", "Open MPI's transport, or auto.")] = None
    oversubscribe: Annotated[bool, _option("--oversubscribe", None, "Allow more ranks than slots.")] = False
    allow_run_as_root: Annotated[bool, _option("--allow-run-as-root", None, "Passed to Open MPI.")] = False
    open: Annotated[bool, _option("--open", None, "Note departures from MLPerf's open division.")] = False
    closed: Annotated[bool, _option("--closed", None, "The same for closed, which fixes the layout.")] = False
    allow_invalid: Annotated[
        bool, _option("--allow-invalid-params -aip", None, "Run what --closed or --accelerator-type would refuse.")
    ] = False
    accelerator: Annotated[
        str | None, _option("--accelerator-type", "NAME", "b200 or mi355: check that they would hold the state.")
    ] = None
    system: Annotated[str | None, _option("--systemname", "NAME", "A name for the storage, in the reports.")] = None
    loops: Annotated[int, _option("--loops", "N", "Repeat the run, with a report for each.")] = 1
    params: Annotated[
        list[str] | None, _option("--params -p", "KEY=VALUE...", "DLIO's names for the layout, counts and pause.")
    ] = None
    config_file: Annotated[
        str | None, _option("--config-file -c", "PATH", "YAML with flags as its keys. It beats the command line.")
    ] = None
    log_level: Annotated[str, _option("--stream-log-level", "LEVEL", "WARNING and above hide progress.")] = "INFO"
    verbose: Annotated[bool, _option("--verbose", None, "Say what will run, and list every host.")] = False
    debug: Annotated[bool, _option("--debug", None, "As --verbose, with the traceback of an error.")] = False
    exec_type: Annotated[str, _option("--exec-type -et", "TYPE", "Only mpi.")] = "mpi"
    dlio: Annotated[str | None, _option("--dlio-bin-path -dp", "PATH", "Has no effect: DLIO is not used.")] = None


class Command(TyperCommand):
    """A command that also takes several words after a flag, as argparse does, and flags from a file."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {name for param in self.params if not getattr(param, "is_flag", True) for name in param.opts}
        groups = _grouped(args, valued)
        for path in [group[1] for group in groups if group[0] in ("--config-file", "-c") and len(group) > 1]:
            for key, value in _read_flags(path).items():
                flag = "--" + str(key).lstrip("-").replace("_", "-")
                names = next((param.opts for param in self.params if flag in param.opts), None)
                if names is None:
                    raise typer.BadParameter(f"{path} sets {key!r}, which is not a flag.", param_hint="--config-file")
                if value is not None:
                    groups = [group for group in groups if group[0] not in names] + _spelled(flag, value, valued)
        return super().parse_args(ctx, [word for group in groups for word in group])


def _grouped(args: list[str], valued: set[str]) -> list[list[str]]:
    """Group each flag with its value. A further word after --hosts or --params gets that flag again."""
    groups: list[list[str]] = []
    for word in args:
        last = groups[-1] if groups else [""]
        flag, equals, value = word.partition("=")
        if len(last) == 1 and last[0] in valued:
            last.append(word)
        elif last[0] in _SEVERAL and not word.startswith("-"):
            groups.append([last[0], word])
        else:
            groups.append([flag, value] if equals and flag in valued else [word])
    return groups


def _spelled(flag: str, value: Any, valued: set[str]) -> list[list[str]]:
    if flag not in valued:
        if not isinstance(value, bool):
            raise typer.BadParameter(f"{flag} must be true or false, not {value!r}.", param_hint="--config-file")
        return [[flag]] if value else []
    if isinstance(value, dict):
        value = [f"{name}={each}" for name, each in value.items()]
    if isinstance(value, list) and flag in _SEVERAL:
        return [[flag, str(each)] for each in value]
    return [[flag, " ".join(map(str, value)) if isinstance(value, list) else str(value)]]


def _read_flags(path: str) -> dict[Any, Any]:
    import msgspec

    try:
        with open(path, "rb") as file:
            return msgspec.yaml.decode(file.read(), type=dict[Any, Any] | None) or {}
    except ImportError:
        raise typer.BadParameter("YAML needs PyYAML: pip install pyyaml", param_hint="--config-file") from None
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise typer.BadParameter(f"Cannot read flags from {path}: {error}", param_hint="--config-file") from None
