"""Extra memory a rank in a process's first save or load of 6 GiB, and its growth from a tenth of the bytes."""

from harness import machine
from harness.contenders import CONTENDERS, DCP
from harness.ranks import largest, launch
from harness.states import State, llama_shapes
from harness.suite import Limit, Row, interleave
from harness.trials import remove

SIZE = 6 << 30  # a tenth must be enough to fill the buffers, whose untouched pages take no memory
REPEATS = 1

_LIBRARIES = ("shardkeep", DCP[0])
_SAME = Limit(4)  # one buffer of the ring
ROWS = [
    Row("save-memory", _LIBRARIES, (Limit(64),), "MiB"),
    Row("load-memory", _LIBRARIES, (Limit(64),), "MiB"),
    Row("save-memory-growth", _LIBRARIES, (_SAME,), "MiB"),
    Row("load-memory-growth", _LIBRARIES, (_SAME,), "MiB"),
]


def measure(plan):
    path = plan.directory / "checkpoint"

    def peaks(name, size):
        # New processes for each call, so that none finds buffers or freed memory that an earlier one left.
        remove(path)
        return {call: launch(plan.ranks, _rank, name, call, plan.scaled(size), path) for call in ("save", "load")}

    def turn(name):
        tenth, full = peaks(name, SIZE // 10), peaks(name, SIZE)
        growth = {f"{call}-memory-growth": full[call] - tenth[call] for call in full}
        return {f"{call}-memory": full[call] for call in full} | growth

    return interleave(plan, turn)


def _rank(name, call, size, path):
    contender, state = CONTENDERS[name](), State(llama_shapes(size))
    if call == "save":
        state.fill()
    extra = machine.extra_memory(getattr(contender, call), state, path)
    state.check(name)
    return largest(extra)
