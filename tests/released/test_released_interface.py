"""Programs written against a release keep working: no name, argument, default, flag or key goes away."""

import functools
import importlib
import json
import operator
from inspect import Parameter

import gymnasium
import pytest
from released import surface
from released.recipes import KEPT, RELEASES
from support import dataset_files

import replaybank as rb
from replaybank import checkpoint, datasets

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parse(arguments):
    """Turn the text between a stored signature's brackets into a signature. `...` stands for any default."""
    names = {"Uniform": rb.Uniform, "Prioritized": rb.Prioritized}
    return surface.signature(eval(f"lambda {arguments.replace('<factory>', '...')}: None", names))


def breaks(old, new):
    """Say how a call that fitted the signature `old` could fail, or mean something else, under `new`."""
    old, new = old.parameters, new.parameters
    order = [name for name, each in new.items() if each.kind in POSITIONAL]
    for position, (name, was) in enumerate(old.items()):
        now = new.get(name)
        if was.kind in STARRED:
            if all(each.kind != was.kind for each in new.values()):
                yield f"{was} is gone"
            elif was.kind == was.VAR_POSITIONAL and len(order) != position:
                yield f"{was} begins at another position"
        elif now is None or now.kind in (*STARRED, now.POSITIONAL_ONLY):
            yield f"{name}= is gone"
        elif was.kind in POSITIONAL and order[position : position + 1] != [name]:
            yield f"{name} has lost its position"
        elif was.default is not was.empty and not same_default(was.default, now.default):
            yield f"{was} has become {now}"
    for name, now in new.items():
        if name not in old and now.kind not in STARRED and now.default is now.empty:
            yield f"{name} is new and required"


def same_default(was, now):
    return now is not Parameter.empty if was is ... else (type(was), was) == (type(now), now)


def signatures(release):
    """Map each public module of a release to its lines of `surface.public_lines`."""
    by_module = {}
    for line in (KEPT / release / "signatures.txt").read_text().splitlines():
        module_name, _, rest = line.partition(":")
        by_module.setdefault(module_name, []).append(rest)
    return by_module


def command_of(release):
    return json.loads((KEPT / release / "command.json").read_text())


@pytest.mark.parametrize(
    ("release", "module_name"), [(release, name) for release in RELEASES for name in signatures(release)]
)
def test_every_released_name_takes_the_calls_that_it_took(release, module_name):
    module, found, lines = importlib.import_module(module_name), [], signatures(release)[module_name]
    for line in lines:
        path, is_called, arguments = line.removesuffix(")").partition("(")
        try:
            member = functools.reduce(getattr, path.split("."), module)
        except AttributeError:
            found.append(f"{path} is gone")
            continue
        if path.partition(".")[0] not in module.__all__:
            found.append(f"{path} has left __all__")
        if is_called:
            found += [f"{path}: {how}" for how in breaks(parse(arguments), surface.signature(member))]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("a, b=1, *, c=2, **rest", None),
        ("a=0, b=1, c=2, d=3, *, e=4, **options", None),
        ("a, *, c=2, **rest", "b= is gone"),
        ("a, renamed=1, *, c=2, **rest", "b= is gone"),
        ("a, /, b=1, *, c=2, **rest", "a= is gone"),
        ("a, new=0, b=1, *, c=2, **rest", "b has lost its position"),
        ("a, *, b=1, c=2, **rest", "b has lost its position"),
        ("a, b=1, *, c=3, **rest", "c=2 has become c=3"),
        ("a, b, *, c=2, **rest", "b=1 has become b"),
        ("a, b=1, *, c=2, d, **rest", "d is new and required"),
        ("a, b=1, *, c=2", "**rest is gone"),
    ],
)
def test_the_comparison_allows_growth_and_finds_each_kind_of_break(new, expected):
    assert list(breaks(parse("a, b=1, *, c=2, **rest"), parse(new))) == ([expected] if expected else [])


def test_what_signatures_do_not_show_is_kept_too():
    from replaybank.integrations.gymnasium import Stepper

    assert issubclass(rb.NotEnoughData, ValueError) and issubclass(checkpoint.CheckpointError, ValueError)
    assert set(checkpoint.summary(KEPT / "0.1.0/host/steps")) >= {
        *("version", "kind", "options", "size", "sizes", "written", "fields", "files", "bytes")
    }
    options = {"extras": True, "omit": (), "time_limit": None, "split": None, "obs_key": None}
    options |= {"terminals": "terminate", "flag_runs": "keep", "inner_flags": "ignore"}
    options |= {"resets": "keep", "nonfinite": "keep"}
    dataset = datasets.read(dataset_files.d4rl_arrays(dataset_files.play()), **options)
    attributes = "name format metadata num_steps num_episodes lengths terminated dropped fields nbytes"
    assert set(dir(dataset)) >= set(attributes.split())
    assert operator.attrgetter("shape", "dtype", "nbytes")(dataset.fields["obs"]) == ((3,), "float32", 12)
    with Stepper(gymnasium.make("CartPole-v1")) as stepper:
        stepper.reset(seed=0)
        assert set(dir(stepper)) >= {"env", "num_envs", "autoreset_mode", "info"}


def test_every_released_flag_and_choice_is_still_offered(release):
    for command, flags in command_of(release)["flags"].items():
        assert set(flags) - set(surface.flags(*command.split())) == set(), command


def test_the_command_gives_the_released_exit_statuses_and_json_keys(tmp_path):
    """The statuses of Ctrl-C and of a closed pipe are in tests/test_cli.py."""
    answers = surface.answers(tmp_path)
    for release in RELEASES:
        for call, was in command_of(release)["calls"].items():
            now = answers[call]
            keys = {*now["keys"], *(key.partition(":")[0] for key in now["keys"])}
            assert (now["status"], set(was["keys"]) - keys) == (was["status"], set()), (release, call)
