"""Refusals of what only the host has so far, so that a buffer on a device never ignores an option."""

from replaybank.core.config import Config
from replaybank.core.layout import Layout


def refuse_unbuilt_options(config: Config, layout: Layout) -> None:
    if config.sampler.period > 1:
        raise NotImplementedError("period: only host buffers have it so far.")
    if getattr(layout, "agents", 0):
        raise NotImplementedError("step.terminated: only host buffers take one for each agent so far.")


def refuse_unbuilt_boundaries(boundaries: str) -> None:
    if boundaries == "episode":
        raise NotImplementedError("boundaries: only host buffers have 'episode' so far.")
