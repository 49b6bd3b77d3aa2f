"""One way to make a buffer on either runtime, so that one test runs on both."""

from dataclasses import dataclass

import replaybank as rb


@dataclass(frozen=True)
class Runtime:
    """Makes buffers that have the host's interface. `example=` is required, as JAX needs it."""

    name: str

    @property
    def is_jax(self):
        return self.name == "jax"

    def make(self, kind, capacity, *args, example, seed=0, **options):
        if not self.is_jax:
            return getattr(rb, kind)(capacity, *args, example=example, seed=seed, **options)
        import replaybank.jax as rbx
        from support.adapter import OnJax

        if kind == "ReplayBuffer":
            # With room for any stream, the JAX buffer keeps just what the host one keeps.
            options.setdefault("episode_length", 1)
        buffer = getattr(rbx, kind)(capacity, *args, **options)
        return OnJax(buffer, buffer.init(example), seed)

    def ItemBuffer(self, *args, **options):
        return self.make("ItemBuffer", *args, **options)

    def ReplayBuffer(self, *args, **options):
        return self.make("ReplayBuffer", *args, **options)

    def SequenceBuffer(self, *args, **options):
        return self.make("SequenceBuffer", *args, **options)


HOST = Runtime("host")
JAX = Runtime("jax")
