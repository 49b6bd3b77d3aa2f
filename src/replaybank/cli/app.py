"""The commands' arguments, and how their results and failures become exit statuses."""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import click

from replaybank.cli import audit, convert, inspect, reader_options, sources, stats, terminal, verify
from replaybank.cli.reader_options import flag, pairs, with_flags
from replaybank.datasets.lerobot_stats import lerobot_stats

Facts = dict[str, Any]
"""What `--json` prints."""

_overwrite = click.option("--overwrite", is_flag=True, help="Replace an output that exists.")
_UNWRITABLE = (".npz", ".npy", ".pkl", ".parquet", ".arrow", ".csv", ".json", ".pt", ".zip")
_COUNT: dict[str, Any] = {"type": click.IntRange(1), "metavar": "N"}


class Status(IntEnum):
    """Exit statuses. `app` explains them."""

    OK = 0
    FOUND = 1
    USAGE = 2
    FAILED = 3
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class _Command(click.Command):
    """Lists the reader options, which all commands share, apart from a command's own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except click.MissingParameter:
            # --plot has an optional value, so in `inspect --plot PATH` click takes PATH for that value.
            # Parse again with the value left empty.
            if "--plot" not in args:
                raise
            return super().parse_args(ctx, ["--plot=" if word == "--plot" else word for word in args])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        records = {param.name: param.get_help_record(ctx) for param in flags}
        for title, shared in (("Options", False), ("Reader options", True)):
            rows = [row for name, row in records.items() if row and (name in reader_options.FLAGS) == shared]
            with formatter.section(title):
                formatter.write_dl(rows, col_max=22)


def _by_key(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> Any:
    """Parse one `N`, or any number of `KEY=N`."""
    try:
        if len(values) == 1 and "=" not in values[0]:
            return int(values[0])
        return {key: int(number) for key, number in (value.rsplit("=", 1) for value in values)} or None
    except ValueError:
        raise click.BadParameter(f"expected one N, or KEY=N for each key, got {' '.join(values)}.") from None


_BY_KEY: dict[str, Any] = {"multiple": True, "callback": _by_key, "metavar": "[KEY=]N"}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="replaybank")
def app() -> None:
    """Look into, check and convert offline RL datasets and replaybank checkpoints.

    PATH is a checkpoint's folder, or a dataset: D4RL, Minari, LeRobot, zarr, robomimic, ManiSkill, ALOHA,
    OGBench, d3rlpy, imitation, Dreamer, DrQ-v2, or arrays under names of your own.

    \b
    Exit status:
      0  all is well
      1  audit found something suspicious, or verify found damage
      2  wrong arguments
      3  the input cannot be read, or the output cannot be written
    """


def _command(show: Callable[[Facts], None], ok: Callable[[Facts], bool] = bool) -> Callable[..., None]:
    """Make a command of a function that takes PATH, the reader options as a dict and its own flags, and gives facts."""

    def register(function: Callable[..., Facts]) -> None:
        @functools.wraps(function)
        def callback(path: str, as_json: bool, **given: Any) -> Status:
            facts = function(path, reader_options.taken_from(given), **given)
            (terminal.show_json if as_json else show)(facts)
            return Status.OK if ok(facts) else Status.FOUND

        path = click.Argument(["path"], type=click.Path(readable=False))
        command = app.command(function.__name__.removeprefix("_"), cls=_Command, params=[path])(callback)
        as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object.")
        command.params.append(as_json)
        command.params += [click.Option([flag(name)], **each) for name, each in reader_options.FLAGS.items()]

    return register


@_command(inspect.show)
@click.option(
    "--plot",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Draw returns (or, with no rewards, states and actions), lengths and frames to a .png, .svg, .pdf or .jpg "
    "file, by default NAME.png here.",
)
@_overwrite
def _inspect(path: str, options: dict[str, Any], plot: str | None, overwrite: bool) -> Facts:
    """Show the fields with their ranges, the frame rate, episodes and returns."""
    if plot is None:
        return inspect.describe(path, options)[0]
    from replaybank.cli import plot as plotting

    return plotting.described_and_drawn(path, options, plot, overwrite)


@_command(audit.show, ok=lambda facts: not facts["suspicious"])
@click.option("--quick", is_flag=True, help="Check only the flags, and do not read the values.")
def _audit(path: str, options: dict[str, Any], quick: bool) -> Facts:
    """Find what would silently hurt learning.

    Reports time limits stored as terminals, runs of flags, unflagged resets, shuffled rows, NaN or infinite
    values, outliers, constant fields, blank episodes and gaps in time, each with a count, an example row and
    the remedy. Exits with 1 if any is suspicious. Give a remedy's options here to see its effect, and to
    convert to apply it.
    """
    return audit.examine(path, options, not quick)


@_command(stats.show)
@click.argument("fields", nargs=-1)
@click.option(
    "--quantiles",
    callback=stats.levels,
    metavar="Q,Q",
    help="Numbers from 0 to 1, or none. By default LeRobot's: 0.01,0.1,0.5,0.9,0.99.",
)
@click.option(
    "--relative",
    multiple=True,
    callback=pairs,
    metavar="FIELD=BASE",
    help="As in action=obs/state: each chunk of actions, less the state at its start. Repeatable.",
)
@click.option("--horizon", **_COUNT, default=1, help="The steps in a relative chunk.")
def _stats(path: str, options: dict[str, Any], fields: tuple[str, ...], **asked: Any) -> Facts:
    """Compute exact means, deviations, ranges and quantiles.

    FIELDS are paths such as action or obs/state. By default they are the observations and the action. A camera
    gets statistics for each channel, from a sample of frames. --json prints what LeRobot keeps in meta/stats.json.
    """
    return lerobot_stats(sources.dataset(path, options), fields or ["obs", "action"], **asked)


@_command(convert.show)
@click.argument("output", type=click.Path(readable=False))
@click.option(
    "--to",
    type=click.Choice(convert.TARGETS),
    help="The output's format. By default d4rl for a .hdf5 or .h5 name, and otherwise checkpoint.",
)
@click.option("--capacity", **_COUNT, help="Checkpoint: the buffer's capacity.")
@click.option("--num-envs", **_COUNT, help="Checkpoint: the envs that will write on.")
@click.option("--frame-stack", **_BY_KEY, help="Checkpoint: observations stack N frames, so store each once.")
@click.option("--stack-axis", **_BY_KEY, help="Checkpoint: the stack's axis.")
@click.option("--compress", is_flag=True, default=None, help="Checkpoint: compress frames, without loss.")
@click.option("--fps", type=float, metavar="N", help="LeRobot: steps in a second. By default the source's.")
@click.option("--tasks", metavar="TEXT", help="LeRobot: the task of all episodes. By default the source's.")
@_overwrite
def _convert(
    path: str, options: dict[str, Any], output: str, to: Any, overwrite: bool, **given: Any
) -> Facts:
    """Write a checkpoint, or a Minari, D4RL or LeRobot dataset.

    OUTPUT appears whole or not at all. The reader options apply the remedies that audit names.
    """
    if not output:
        raise click.UsageError("OUTPUT is empty.")
    if (suffix := Path(output).suffix.lower()) in _UNWRITABLE and not to:
        raise click.UsageError(f"{output}: cannot write such a file. Give --to {'|'.join(convert.TARGETS)}.")
    to = to or ("d4rl" if suffix in (".hdf5", ".h5") else "checkpoint")
    shape = {name: value for name, value in given.items() if value is not None}
    for name in shape:
        if to != (taker := "lerobot" if name in ("fps", "tasks") else "checkpoint"):
            raise click.UsageError(f"{flag(name)} applies to --to {taker}, not to {to}.")
    return convert.convert(path, output, to, options, shape, overwrite)


@_command(verify.show, ok=lambda facts: facts["ok"])
def _verify(path: str, options: dict[str, Any]) -> Facts:
    """Check a checkpoint's checksums, or read all of a dataset.

    Exits with 1, and names the file, if something is damaged.
    """
    return verify.verify(path, options)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    if isinstance(error, ValueError | TypeError | OSError | ImportError):
        return with_flags(str(error))
    return f"unexpected {type(error).__name__}: {error}. Set REPLAYBANK_TRACEBACK=1 to see where."


def run(arguments: Sequence[str]) -> int:
    """Run a command. Whatever goes wrong is one line on stderr, and with `--json` an object on stdout too."""
    hint = None
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: terminal.say(f"warning: {text}", stderr=True)
            with app.make_context("replaybank", list(arguments) or ["--help"]) as context:
                return int(app.invoke(context))
    except click.exceptions.Exit as done:
        return done.exit_code
    except KeyboardInterrupt:
        status, message = Status.INTERRUPTED, "interrupted."
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Status.PIPE_CLOSED
    except click.UsageError as error:
        status, message = Status.USAGE, error.format_message()
        hint = f"Try '{error.ctx.command_path if error.ctx else 'replaybank'} --help'."
    except Exception as error:
        if os.environ.get("REPLAYBANK_TRACEBACK"):
            raise
        status, message = Status.FAILED, _explain(error)
    terminal.say(f"error: {message}", "red", stderr=True)
    if hint:
        terminal.say(hint, stderr=True)
    if "--json" in arguments:
        terminal.show_json({"error": message})
    return status
