"""One way to make a buffer on any runtime, so that one test runs on all."""

import importlib
from dataclasses import dataclass, fields

import optree

import replaybank as rb


def refuse_empty_draw(record):
    """Return a draw from a device as the host would: an empty one must be all zeros, and raises `NotEnoughData`."""
    if record.mask.any():
        assert record.mask.reshape(len(record.mask), -1)[:, 0].all(), "only part of the batch was drawn"
        return record
    for name in {field.name for field in fields(record)} - {"ids", "start", "source"}:
        leaves = optree.tree_leaves(getattr(record, name), namespace="replaybank")
        assert not any(leaf.any() for leaf in leaves), f"{name} is not zero in an empty draw"
    raise rb.NotEnoughData("The draw was empty.")


def refuse_null_ids(ids):
    """Like `refuse_empty_draw`, for `sample_ids`."""
    if (ids == -1).all():
        raise rb.NotEnoughData("The draw was empty.")
    return ids


@dataclass(frozen=True)
class Runtime:
    """Makes buffers that have the host's interface. `example=` is required, as JAX needs it."""

    name: str
    compress: bool = False

    @property
    def is_jax(self):
        return self.name == "jax"

    @property
    def is_torch(self):
        return self.name == "torch"

    @property
    def is_host(self):
        """If not, it has the rules of fixed shapes: spare room, empty draws, and bad priorities that are counted."""
        return self.name == "host"

    @property
    def is_on_cpu(self):
        if self.is_jax:
            import jax

            return jax.default_backend() == "cpu"
        if self.is_torch:
            from support.torch_adapter import DEVICE

            return DEVICE.type == "cpu"
        return True

    @property
    def module(self):
        return rb if self.is_host else importlib.import_module(f"replaybank.{self.name}")

    def adapted(self, function, *args, **options):
        """Call `load`, `from_dataset` or a PyTorch constructor, and give the result the host's interface."""
        if self.is_jax:
            from support.adapter import OnJax

            return OnJax(*function(*args, **options))
        if self.is_torch:
            from support.torch_adapter import DEVICE, OnTorch

            return OnTorch(function(*args, **options, device=DEVICE))
        return function(*args, **options)

    def make(self, kind, capacity, *args, example, seed=0, **options):
        cls = getattr(self.module, kind)
        if kind == "ReplayBuffer" and not self.is_host and ("frame_stack" in options or len(args) > 1):
            options.setdefault("episode_length", 1)  # The default's room, without its warning.
        if self.compress:
            options.setdefault("compress", True)
        if not self.is_jax:
            return self.adapted(cls, capacity, *args, example=example, seed=seed, **options)
        from support.adapter import OnJax

        buffer = cls(capacity, *args, **options)
        return OnJax(buffer, buffer.init(example), seed)

    def ItemBuffer(self, *args, **options):
        return self.make("ItemBuffer", *args, **options)

    def ReplayBuffer(self, *args, **options):
        return self.make("ReplayBuffer", *args, **options)

    def SequenceBuffer(self, *args, **options):
        return self.make("SequenceBuffer", *args, **options)


HOST = Runtime("host")
COMPRESSED = Runtime("host", compress=True)
JAX = Runtime("jax")
TORCH = Runtime("torch")
