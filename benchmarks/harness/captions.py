"""What the page of figures calls each row and each contender, and the section that each row stands in."""

from typing import NamedTuple

CONTENDERS = {
    **dict.fromkeys(("shardkeep", "to-hf", "to-dcp", "to-bfloat16", "average", "one-file"), "shardkeep"),
    "shardkeep:overlap": "shardkeep with overlap",
    "copy": "One copy",
    "dcp": "DCP",
    "first": "The first save",
    "floor": "The slower of disk and send",
    "gloo": "Plain Gloo send",
    "megatron": "Megatron Core",
    "obstore": "Plain obstore",
    "raw": "Bare disk",
    "raw-twice": "Bare disk, twice the bytes",
    "runai": "Run:ai streamer",
    "save-and-load": "Full save and load",
    "shared": "One shared directory",
    "stock": "Stock Trainer",
    "unchecked": "Without the check",
    "unshared": "With `share_reads=False`",
    **{name: name for name in ("safetensors", "fastsafetensors", "torch-checkpointing")},
    **{
        name: f"`{name}`"
        for name in ("torch.save", "from_pretrained", "save_pretrained", "dcp_to_torch_save", "zero_to_fp32")
    },
}


class Section(NamedTuple):
    """A table. With `columns`, each row's name has a `{}` for them, and each contender gets a line."""

    title: str
    text: str
    rows: dict[str, str]
    columns: tuple[str, ...] = ()


_READERS = {
    "columns": "Rows to columns",
    "replicas-shardkeep": "Replicas, from shardkeep's format",
    "replicas-hf": "Replicas, from Hugging Face files",
    "replicas-dcp": "Replicas, from DCP",
    "replicas-torch": "Replicas, from `torch.save`",
}
_FINITE = {
    "float32": "1 GiB of float32",
    "bfloat16": "1 GiB of bfloat16",
    "wide": "1 GiB of bfloat16 with large values",
    "small": "20,000 tensors of 4 KiB",
}
_FORMATS = {"shardkeep": "shardkeep's format", "hf": "Hugging Face", "dcp": "DCP"}

SECTIONS = [
    Section(
        "Saves and loads",
        "The state has 291 bfloat16 DTensors in the proportions of Llama 2 7B, 2 GiB in all, sharded by rows. "
        "The small state has 20,000 DTensors of 4 KiB, so its time goes to Python and not to the disk.",
        {
            "save": "Durable save",
            "cold-load": "Cold load",
            "warm-load": "Warm load",
            "rows-to-columns": "Cold load, rows to columns",
            "tmpfs-save": "Save to tmpfs",
            "tmpfs-load": "Load from tmpfs",
            "small-save": "Durable save, small state",
            "small-load": "Cold load, small state",
        },
    ),
    Section(
        "Memory",
        "Each figure is the rise in a rank's peak resident size during a new process's first call, with a state of "
        "6 GiB. The growth is how much more that is than with a tenth of the bytes.",
        {
            "save-memory": "Save",
            "save-memory-growth": "Save, growth",
            "load-memory": "Load",
            "load-memory-growth": "Load, growth",
            "export-memory": "Export to Hugging Face",
            "export-memory-growth": "Export, growth",
            "hf-load-memory": "Load from Hugging Face",
            "hf-load-memory-growth": "Load from Hugging Face, growth",
        },
    ),
    Section(
        "Async saves",
        "The state is 100 weights with their AdamW moments, 2 GiB in all. DCP has a reused stager, its plan cache and "
        "four writer threads, and runs in the better of its thread and process modes. The time lost is that of a save "
        "and ten training steps, less the steps alone. With no spare core, a save's CPU time comes out of training's.",
        {
            "pause": "Pause",
            "overlap-pause": "Pause with overlap",
            "durable": "Time until durable",
            "cpu-time": "CPU time a rank",
            "time-lost": "Training time lost",
            "beyond-share": "Memory beyond a rank's share",
            "more-memory": "Memory added by 100 saves",
            "more-threads": "Threads added by 100 saves",
            "more-descriptors": "Descriptors added by 100 saves",
            "more-keys": "Store keys added by 100 saves",
        },
    ),
    Section(
        "GPUs",
        "FSDP2 trains 3 GiB of state on each GPU with fused AdamW, in a job whose only backend is NCCL.",
        {
            "gpu-staging": "Copy to host memory",
            "gpu-pause": "Pause",
            "gpu-overlap-pause": "Pause with overlap",
            "gpu-time-lost": "Training time lost",
            "gpu-overlap-time-lost": "Training time lost with overlap",
            "gpu-load": "Warm load",
            "gpu-memory": "Extra GPU memory",
        },
    ),
    Section(
        "The Hugging Face Trainer",
        "One process trains a Llama with AdamW, 1 GiB in all, on one thread. The time lost is the pause, plus the time "
        "for which the training thread does not run until the save has ended.",
        {"trainer-pause": "Pause", "trainer-time-lost": "Time lost for each checkpoint"},
    ),
    Section(
        "Hugging Face files",
        "A Llama of 2 GiB in four files is loaded cold into a model under FSDP2. The streamer and fastsafetensors are "
        "made for GPUs, and run here on CPUs. `from_pretrained` is followed by `fully_shard`.",
        {"hf-cold-load": "Cold load"},
    ),
    Section(
        "Exports",
        "A Llama of 2 GiB under FSDP2 is written as a Hugging Face folder, and every contender syncs its files. "
        "`save_pretrained` includes gathering the model, and DCP's writer includes its consolidation.",
        {"export": "Export to four files", "export-one-file": "Export to one file"},
    ),
    Section(
        "Megatron",
        "A state of 2 GiB goes through Megatron's API. The plans are rank 0's CPU time for 1,024 ranks of 260 shards. "
        "Those ranks are threads of one process, so the figures leave out the Store and the network.",
        {
            "megatron-save": "Durable save",
            "megatron-cold": "Cold load",
            "megatron-warm": "Warm load",
            "megatron-first": "Plan of the first save",
            "megatron-again": "Plan of a later save",
        },
    ),
    Section(
        "DCP checkpoints",
        "A DCP checkpoint of 1 GiB is loaded as it is, without a conversion.",
        {
            "dcp-cold-load": "Cold load",
            "dcp-warm-load": "Warm load",
            "dcp-rows-to-columns": "Cold load, rows to columns",
        },
    ),
    Section(
        "Conversions",
        "One process converts a checkpoint of 2 GiB from the page cache. The source is DCP's unless the row names "
        "another. `dcp_to_torch_save` writes one `torch.save` file, and does not sync it.",
        {
            **{f"convert-{name}": f"To {words}" for name, words in _FORMATS.items()},
            **{f"convert-{name}-memory": f"To {words}, extra memory" for name, words in _FORMATS.items()},
            "convert-one-tensor-memory": "One float32 tensor to bfloat16, extra memory",
            "average-memory": "The mean of three checkpoints, extra memory",
            "zero3-to-hf": "DeepSpeed ZeRO-3 to Hugging Face",
            "zero3-to-hf-memory": "DeepSpeed ZeRO-3 to Hugging Face, extra memory",
        },
    ),
    Section(
        "Publishing",
        "The model is a Llama of 1 GiB in bfloat16. Between versions, 1% of its weights move by one or two units in "
        "the last place. Subscribers read from the disk, as another node would.",
        {
            "delta-size": "Size of a delta, against a full version",
            "publish-and-pull": "Publish and pull, on the disk",
            "publish-pause": "Pause of `publish`",
            "direct-pull": "Direct pull, from 2 ranks to 1",
            "publisher-memory": "Publisher's memory beyond two copies",
            "publisher-growth": "Memory added by versions 101 to 200",
        },
    ),
    Section(
        "Node-local disks",
        "Each rank has a private directory on the one disk, and the state has 2 GiB. With the directories swapped, "
        "every byte comes from the other rank, over loopback.",
        {
            "private-save": "Durable save",
            "private-load": "Cold load, same layout",
            "private-sent": "Bytes from peers in that load",
            "swapped-load": "Warm load, directories swapped",
            "tiny-save": "Save of 8 tensors of 4 KiB on 4 ranks",
        },
    ),
    Section(
        "Replicas and unchanged tensors",
        "Each rank has a private directory on the one disk, and the state has 1 GiB.",
        {
            "two-replicas": "Save with `replicas=2`",
            "frozen-save": "Later save of a model that is 99% frozen",
            "frozen-written": "Bytes that it writes, against the first save",
        },
    ),
    Section(
        "Shared reads",
        "Four ranks need the same bytes of a cold checkpoint of 2 GiB.",
        _READERS | {f"{name}-read": f"{words}: disk reads of each byte" for name, words in _READERS.items()},
    ),
    Section(
        "Object stores",
        "A SeaweedFS server shares the cores, and takes most of their time. The near state has 1 GiB. The distant "
        "one has 2 GiB, and 30 ms are added to each request. Plain obstore moves as many bytes, but plans nothing and "
        "throws away what it reads. DCP goes through s3fs.",
        {
            "s3-save": "Near save",
            "s3-load": "Near load",
            "s3-save-memory": "Near save, extra memory",
            "s3-load-memory": "Near load, extra memory",
            "distant-save": "Distant save",
            "distant-copy": "Distant copy of 256 files",
            "distant-load": "Distant load from 256 files",
            "distant-plan": "Plan of that load",
            "distant-save-memory": "Distant save of 0.6 GiB, extra memory",
            "distant-save-memory-tenfold": "Distant save of 6 GiB, extra memory",
            "distant-load-memory": "Distant load of 0.6 GiB, extra memory",
            "distant-load-memory-tenfold": "Distant load of 6 GiB, extra memory",
        },
    ),
    Section(
        "Checking for NaN and Inf",
        "A Checkpointer saves with and without `check_finite`. The CPU time is that of all of a rank's threads. "
        "A block with numbers of 2 or more takes two passes, and any other block takes one.",
        {
            f"{name}-{figure}": f"{words}: {what}"
            for figure, what in (("cpu", "CPU time"), ("pause", "pause"))
            for name, words in _FINITE.items()
        },
    ),
    Section(
        "Planning for many ranks",
        "The model has 1,092 tensors with the shapes of Llama 3 405B, in [five layouts](scale.md#layouts). The ranks "
        "are made up, and their plans go through the real planner, manifest and reader in one process. Times are CPU "
        "time. DCP's plan is `create_global_plan` and pickling its metadata, without gathering the plans. DCP's load "
        "plan is for 64 ranks.",
        {
            "plan-{}": "Plan and manifest, 512 ranks",
            "manifest-{}": "Size of the manifest, 512 ranks",
            "large-{}": "Plan and manifest, 16,384 ranks",
            "growth-{}": "Growth from 512 to 16,384 ranks",
            "again-{}": "Plan of a repeated save, 16,384 ranks",
            "peak-{}": "Rank 0's memory, 16,384 ranks",
            "load-plan-{}": "One rank's load plan, 16,384 ranks",
            "balance-{}": "Busiest writer above the mean, 512 ranks",
            "large-balance-{}": "Busiest writer above the mean, 16,384 ranks",
        },
        ("fsdp", "hsdp", "3d", "flat", "one-buffer"),
    ),
    Section(
        "Coordination",
        "The counts come from the real protocol, with ranks as threads and four tensors. Each is the most on any rank "
        "but rank 0, without polls and heartbeats. A manifest under 16 KiB goes to every rank, as it does at 64 ranks. "
        "A larger one goes to one rank for each directory, and the Store's figures leave that rank out.",
        {
            **{
                f"{name}-{ranks}": f"{words}, {ranks} ranks"
                for name, words in [
                    ("store-operations", "Store operations in a repeated save"),
                    ("store-bytes", "Store bytes in a repeated save"),
                    ("storage-calls", "Storage calls in a load"),
                ]
                for ranks in (64, 512)
            },
            "teams": "Rank 0's time to arrange shared reads, 16,384 ranks",
            "teams-reply": "Size of its answer to each rank",
        },
    ),
]
