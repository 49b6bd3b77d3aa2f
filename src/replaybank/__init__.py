from replaybank.core.errors import NotEnoughData
from replaybank.core.options import Hindsight, Prioritized, Recent, Uniform
from replaybank.core.records import Batch, Step, Transitions, Windows
