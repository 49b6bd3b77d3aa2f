"""The three runtimes spell the same thing the same way. All that may differ between them is listed here."""

import inspect

import pytest

import replaybank as rb
import replaybank.jax as rbx
import replaybank.torch as rbt

RUNTIMES = {"host": rb, "jax": rbx, "torch": rbt}
ALL_NAMES = sorted({name for module in RUNTIMES.values() for name in module.__all__})

NAMES_ONLY_ON = {
    "prefetch": {"host"},
    "attach": {"host"},
    "State": {"jax"},
    "restore_from_0_1": {"jax"},
    "NotEnoughData": {"host", "torch"},
    "RolloutBuffer": {"host", "torch"},
}
MEMBERS_ONLY_ON = {
    "name": {"host"},
    "metadata": {"host"},
    "init": {"jax"},
    "device": {"torch"},
    "share_memory": {"torch"},
    "__len__": {"host", "torch"},
    "reseed": {"host", "torch"},
    "size": {"jax", "torch"},
    "episode_length": {"jax", "torch"},
    "ignored_priorities": {"jax", "torch"},
    "ignored_terminations": {"jax", "torch"},
}
ARGUMENTS_ONLY_ON = {
    **{name: {"host"} for name in ("folder", "compress", "shared", "env", "background")},
    **{name: {"jax"} for name in ("state", "key", "stop_gradient")},
    "device": {"torch"},
    "compiled": {"torch"},
    "widen": {"host", "torch"},
    "seed": {"host", "torch"},
    "example": {"host", "torch"},  # On JAX it goes to `init`.
    "episode_length": {"jax", "torch"},
}


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("replaybank")]
    return {name for base in ours for name in vars(base) if name[0] != "_" or name == "__len__"}


def arguments(function):
    """Each argument's name, kind and default. A property is taken as a method, which it is on JAX."""
    function = function.fget if isinstance(function, property) else function
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def assert_present_as_listed(place, found, exceptions):
    """`found` has the names of each runtime. Return those that all of them have."""
    common = set.intersection(*map(set, found.values()))
    for name in set().union(*found.values()) - common:
        having = {runtime for runtime, names in found.items() if name in names}
        assert having == exceptions.get(name, set()) & found.keys(), f"{place}: only {having} have {name}"
    return common


def assert_same_arguments(place, functions):
    found = {runtime: arguments(function) for runtime, function in functions.items()}
    names = {runtime: [name for name, *_ in own] for runtime, own in found.items()}
    common = assert_present_as_listed(place, names, ARGUMENTS_ONLY_ON)
    first, *others = ([each for each in own if each[0] in common] for own in found.values())
    assert all(other == first for other in others), f"{place}: {found}"


def test_the_modules_export_the_same_names():
    assert_present_as_listed(
        "__all__", {name: module.__all__ for name, module in RUNTIMES.items()}, NAMES_ONLY_ON
    )


@pytest.mark.parametrize("name", ALL_NAMES)
def test_members_and_arguments_agree_in_name_order_kind_and_default(name):
    values = {
        runtime: getattr(module, name) for runtime, module in RUNTIMES.items() if name in module.__all__
    }
    first = next(iter(values.values()))
    if not (name.endswith(("Buffer", "Mixture")) or inspect.isfunction(first)):
        assert all(value is first for value in values.values())
        return
    assert_same_arguments(name, values)
    if isinstance(first, type):
        found = {runtime: members(cls) for runtime, cls in values.items()}
        assert_present_as_listed(name, found, MEMBERS_ONLY_ON)
        for member in set().union(*found.values()):
            having = {
                runtime: getattr(cls, member) for runtime, cls in values.items() if member in found[runtime]
            }
            assert_same_arguments(f"{name}.{member}", having)


def test_on_jax_the_state_comes_first_and_the_key_of_a_draw_next():
    for cls in rbx.ItemBuffer, rbx.SequenceBuffer, rbx.ReplayBuffer, rbx.Mixture:
        for member in members(cls) - {"init", "from_dataset"}:
            if callable(method := getattr(cls, member)):
                draws = member.startswith("sample") or member == "future_ids"
                wanted = ["self", "state", "key"][: 2 + draws]
                assert [name for name, *_ in arguments(method)][: len(wanted)] == wanted, (
                    f"{cls.__name__}.{member}"
                )
