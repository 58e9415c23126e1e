"""Under data parallelism one rank decides, so that all agree whatever their weights, data and clocks."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from secateur.errors import SecateurError

T = TypeVar("T")


def decided(decide: Callable[[], T], group: "dist.ProcessGroup | None") -> T:
    """What `decide` gives on the group's first rank. If it raises there, all raise, and none is left waiting."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) == 1:
        return decide()
    message: list[Any] = [None, "it was interrupted"]
    try:
        if dist.get_rank(group) == 0:
            message = [decide(), None]
    except Exception as error:
        message = [None, f"{type(error).__name__}: {error}"]
        raise
    finally:
        dist.broadcast_object_list(message, group=group, group_src=0)
    if message[1] is not None:
        raise SecateurError(f"pruning failed on the first rank: {message[1]}")
    return cast(T, message[0])
