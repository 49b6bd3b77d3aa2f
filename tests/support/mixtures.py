"""A `Mixture` of any runtime behind the host's interface."""

import replaybank as rb
import replaybank.jax as rbx
import replaybank.torch as rbt
from support.adapter import OnJax
from support.torch_adapter import OnTorch


class MixedOnJax(OnJax):
    """Keeps its state in the members' adapters, so that a test can write to them as on the host."""

    def __init__(self, members, shares):
        self.members = members
        super().__init__(rbx.Mixture([member.buffer for member in members], shares), self.state)

    @property
    def state(self):
        return tuple(member.state for member in self.members)

    @state.setter
    def state(self, states):
        for member, state in zip(self.members, states, strict=True):
            member.state = state


def mix(members, shares=(0.5, 0.5)):
    if isinstance(members[0], OnTorch):
        return OnTorch(rbt.Mixture([member.buffer for member in members], shares))
    return (MixedOnJax if isinstance(members[0], OnJax) else rb.Mixture)(members, shares)
