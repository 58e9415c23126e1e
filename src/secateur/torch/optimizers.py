"""Runs code around an optimizer's step, in a way that schedulers and gradient scalers do not notice."""

from collections.abc import Callable, Iterator
from functools import wraps
from types import MethodType
from typing import Any

from torch.optim import Optimizer

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def nested(optimizer: Optimizer) -> Iterator[Optimizer]:
    """It and those that it wraps, as sharded and look-ahead optimizers do."""
    yield optimizer
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer):
            yield from nested(inner)


def surround(optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]) -> Callable[[], None]:
    """Calls `before` once a step has its gradients, and `after` when it is over. The result undoes this."""

    def prepared(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        before()
        return tuple(map(followed, args)), {key: followed(value) for key, value in kwargs.items()}

    def followed(closure: Any) -> Any:
        """A closure makes the gradients within the step."""

        def both(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            before()
            return loss

        return both if callable(closure) else closure

    if getattr(type(optimizer).step, "hooked", False) and "_optimizer_step_pre_hooks" in vars(optimizer):
        first, last = optimizer.register_step_pre_hook(prepared), optimizer.register_step_post_hook(lambda *_: after())

        def unhook() -> None:
            first.remove()
            last.remove()

        return unhook

    # A wrapper that never ran Optimizer's constructor has no hooks.
    plain = optimizer.step

    @wraps(plain)
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = prepared(None, args, kwargs)
        loss = plain(*args, **kwargs)
        after()
        return loss

    vars(optimizer)["step"] = MethodType(step, optimizer)
    return lambda: vars(optimizer).update(step=plain)
