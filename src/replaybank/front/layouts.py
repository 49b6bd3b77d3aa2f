"""The layout that an example or a first write gives a buffer."""

from replaybank.core.config import Config
from replaybank.core.layout import Layout
from replaybank.core.records import Tree
from replaybank.core.steps import StepLayout


def infer_layout(
    kind: str, config: Config, tree: Tree, axes: int, hint: str, first_axis: int | None
) -> Layout:
    """`tree` has `axes` leading axes, which `hint` explains. `first_axis` is the length of the first."""
    if kind == "ReplayBuffer":
        return StepLayout.of(tree, config.frame_stack, config.stack_axis, axes, hint, first_axis=first_axis)
    return Layout.infer("item" if kind == "ItemBuffer" else "row", tree, axes, hint, first_axis=first_axis)
