"""A checkpoint transport for torchft: `Manager(..., checkpoint_transport=ShardkeepTransport(host))`."""

# ruff: noqa: E402
from __future__ import annotations

from shardkeep.integrations._hosts import check_methods, require

require("torchft", "torchft")

from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import combinations
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torchft.checkpointing import CheckpointTransport

import shardkeep as sk
from shardkeep._support import internals, read_version, withdraw_versions

__all__ = ["ShardkeepTransport"]

_METHODS = {
    "metadata": "",
    "send_checkpoint": "dst_ranks step state_dict timeout",
    "disallow_checkpoint": "",
    "recv_checkpoint": "src_rank metadata step timeout",
    "shutdown": "wait",
}
_DTENSOR = "shardkeep.DTensor"


class ShardkeepTransport(CheckpointTransport[Any]):  # type: ignore[misc]
    """Sends a recovering replica the state of a healthy one, with a hash on every block and no pickle.

    Args:
        host: The address of this host at which the other replicas reach it. It is the only one that is listened on.
        meshes: The device meshes of the state's DTensors, or those that they are slices of.
    """

    def __init__(self, host: str, *, meshes: Iterable[DeviceMesh] = ()) -> None:
        check_methods(CheckpointTransport, _METHODS, "this release of torchft", "torchft 0.2")
        self._meshes = {_name_of(each): each for mesh in meshes for each in _slices(mesh)}
        self._publisher = sk.Publisher(f"tcp://[{host}]:0" if ":" in host else f"tcp://{host}:0", collective=False)
        self._is_serving = False

    def metadata(self) -> str:
        """Return the address that a recovering replica reads from."""
        return self._publisher.address

    def send_checkpoint(self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta) -> None:
        """Copy the state to host memory, and serve it from there."""
        self._is_serving = True
        state = {"state": internals.map_leaves(DTensor, self._take_apart, state_dict)}
        self._publisher.publish(step, state).wait(timeout.total_seconds())

    def disallow_checkpoint(self) -> None:
        """Stop serving the state, and free its copy."""
        if self._is_serving:
            self._is_serving = False
            withdraw_versions(self._publisher)

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        """Return the state of `step`. Its plain tensors are on the CPU."""
        with sk.Subscriber(metadata, timeout=timeout.total_seconds(), collective=False) as subscriber:
            state = read_version(subscriber, step, timeout.total_seconds())["state"]
        return internals.map_leaves(dict, self._put_together, state, lambda each: _DTENSOR in each)

    def shutdown(self, wait: bool = True) -> None:
        """Stop listening."""
        self._publisher.close()

    def _take_apart(self, tensor: DTensor) -> dict[str, Any]:
        """Each rank sends its own shard to the rank that has its place in the other replica."""
        if (mesh := _name_of(tensor.device_mesh)) not in self._meshes:
            raise sk.StateError(f"The state has a DTensor on the mesh {mesh}. Give that to the transport, in meshes=.")
        placements = [internals.placement_as_data(each) for each in tensor.placements]
        sizes = {"shape": tensor.shape, "stride": tensor.stride()}
        return {_DTENSOR: mesh, "local": tensor.to_local().detach(), "placements": placements, "sizes": sizes}

    def _put_together(self, parts: dict[str, Any]) -> DTensor:
        if (mesh := self._meshes.get(parts[_DTENSOR])) is None:
            raise sk.StateError(f"The other replica has the mesh {parts[_DTENSOR]}, which is not in meshes= here.")
        placements = [internals.placement_from_data(*each) for each in parts["placements"]]
        return DTensor.from_local(parts["local"], mesh, placements, run_check=False, **parts["sizes"])


def _name_of(mesh: DeviceMesh) -> str:
    return f"{mesh.mesh_dim_names or ''} of shape {list(mesh.shape)}".strip()


def _slices(mesh: DeviceMesh) -> Iterator[DeviceMesh]:
    names = mesh.mesh_dim_names or ()
    yield from (mesh[each] for count in range(1, len(names)) for each in combinations(names, count))
    yield mesh
