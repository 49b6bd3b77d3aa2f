"""`audit`: what would silently hurt learning."""

import dataclasses
import shlex
from typing import Any

from replaybank import checkpoint
from replaybank.cli import sources, terminal
from replaybank.cli.reader_options import as_arguments, with_flags
from replaybank.cli.saved_steps import SavedSteps
from replaybank.cli.terminal import counted, say
from replaybank.datasets import Dataset, read
from replaybank.datasets.findings import Finding, example_of


def examine(path: str, options: dict[str, Any], deep: bool) -> dict[str, Any]:
    """Return the facts that `--json` prints."""
    folder = sources.checkpoint_folder(path)
    summary = checkpoint.summary(folder) if folder else {}
    if folder and not options and (summary["kind"] != "ReplayBuffer" or not summary["size"]):
        format, steps = "checkpoint", summary["size"]
        findings = SavedSteps(folder).findings() if deep else []
        mending = options
    else:
        dataset = sources.dataset(path, options)
        with terminal.progress("Auditing") as progress:
            findings = dataset.report(deep=deep, progress=progress)
            mending = _with_remedies(dataset, options, findings)
        format, steps = "checkpoint" if folder else dataset.format, dataset.num_steps
        if folder:
            findings += SavedSteps(folder).findings()
    return {
        "path": path,
        "format": format,
        "steps": steps,
        "deep": deep,
        "suspicious": sum(finding.suspicious for finding in findings),
        "findings": [_entry(finding) for finding in findings],
        "convert_arguments": as_arguments(mending),
    }


def _entry(finding: Finding) -> dict[str, Any]:
    texts = {"message": with_flags(finding.message), "remedy": with_flags(finding.remedy)}
    return dataclasses.asdict(finding) | texts | {"arguments": as_arguments(finding.options)}


def _with_remedies(dataset: Dataset, given: dict[str, Any], findings: list[Finding]) -> dict[str, Any]:
    """Return the options that were given, with those of every suspicious finding's remedy."""
    options = dict(given)
    for finding in findings:
        for name, value in finding.options.items() if finding.suspicious else ():
            if name == "omit":
                value = list(dict.fromkeys([*options.get(name, ()), *value]))
            elif name == "keys":
                value = options.get(name, {}) | value
            options[name] = value
    remedies = {name: value for name, value in options.items() if value != given.get(name)}
    if "episodes" in given and remedies and "episodes" not in remedies:
        # A remedy may split or join episodes, and the chosen rows then have other numbers.
        options["episodes"] = sorted(set(read(dataset, **remedies).episode_numbers.tolist()))
    return options


def show(facts: dict[str, Any]) -> None:
    say(f"{facts['path']}: {facts['format']}, {counted(facts['steps'], 'step')}", "bold")
    for finding in facts["findings"]:
        label, style = ("suspicious", "bold yellow") if finding["suspicious"] else ("note", "cyan")
        say()
        say(f"{label}: {finding['kind']}", style)
        say(finding["message"], indent=2, wrap=True)
        if example := example_of(finding["row"], finding["part"], finding["episode"]):
            say(example, indent=2, wrap=True)
        if finding["remedy"]:
            say(f"Remedy: {finding['remedy']}", indent=2, wrap=True)
    say()
    skipped = "" if facts["deep"] else " The values were not read: leave out --quick to check them too."
    if not facts["suspicious"]:
        say(f"Nothing suspicious.{skipped}", "green", wrap=True)
        return
    say(f"{counted(facts['suspicious'], 'suspicious finding')}.{skipped}", "bold yellow", wrap=True)
    if any(finding["suspicious"] and finding["arguments"] for finding in facts["findings"]):
        say("If the remedies fit your task, this applies them:")
        path = f"./{facts['path']}" if facts["path"].startswith("-") else facts["path"]
        say(shlex.join(["replaybank", "convert", path, "OUTPUT", *facts["convert_arguments"]]), indent=2)
