"""How the library's JAX functions are compiled."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from replaybank.jax.inputs import is_traced

Function = Callable[..., Any]


def compiled(*static: int, **options: Any) -> Callable[[Function], Any]:
    """Jit a function with these static arguments, under JAX's usual promotion rules whatever the user's are."""

    def decorate(function: Function) -> Any:
        @functools.wraps(function)
        def lenient(*args: Any) -> Any:
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                return function(*args)

        return jax.jit(lenient, static_argnums=static, **options)

    return decorate


def in_place(function: Function) -> Function:
    """Jit a function that takes over the memory of its first argument, a state, and returns the new one."""
    donating, keeping = compiled(donate_argnums=0)(function), compiled()(function)

    @functools.wraps(function)
    def call(state: Any, *args: Any) -> Any:
        # A concrete state beside traced values is shared, as under vmap, by several results.
        shared = not is_traced(state.ring.size) and any(map(is_traced, jax.tree.leaves(args)))
        return (keeping if shared else donating)(state, *args)

    return call
