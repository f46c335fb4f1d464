"""Notes the random tensors that a steady run draws, and gives one rank those of all."""

import collections
import pickle
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fakepg._backend import sites
from fakepg._check import sketches
from fakepg._compat import training
from fakepg._drills.logbook import Draw, Logbook
from fakepg._model import Frame
from fakepg._model.variation import Variation
from fakepg._observe import reading
from fakepg._observe.events import Subscriber

DRAWS = frozenset(("randn", "randn_like", "rand", "rand_like", "randint", "randint_like"))
_MOST_DRAWS = 64
_MOST_ELEMENTS = 2**22


class Noise(Subscriber):
    def __init__(self, variation: Variation, book: Logbook) -> None:
        self._variation, self._book = variation, book
        self._counts = collections.Counter[Frame | None]()
        self._is_training = False

    def optimizer_made(self, optimizer: Optimizer) -> None:
        """What is drawn before that makes the weights."""
        self._is_training = True

    def is_watched(self, name: str) -> bool:
        has_room = len(self._book.draws) < _MOST_DRAWS
        return name in DRAWS and self._is_training and has_room

    def drawn(self, result: Any) -> Any:
        """What the script gets."""
        if type(result) is not Tensor or not reading.is_readable(result):
            return result
        line = next(iter(sites.current().stack), None)
        self._counts[line] += 1
        key = (line, self._counts[line])
        if pickled := self._variation.draws.get(key):
            given = pickle.loads(pickled)
            if (given.shape, given.dtype) == (result.shape, result.dtype):
                result = given.to(result.device).requires_grad_(result.requires_grad)
        copy = reading.copy_of(result)
        with training.unseen():
            pickled = pickle.dumps(copy) if copy.numel() <= _MOST_ELEMENTS else None
        step = len(self._book.steps) + 1
        self._book.draws[key] = Draw(step, tuple(copy.shape), sketches.digest_of(copy), pickled)
        return result
