"""The interface between an algorithm and the training loop, and its named-array format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from safetensors.numpy import save

from gyoji.core.arrays import Array
from gyoji.core.card import Card
from gyoji.learn.context import TrainingContext
from gyoji.learn.hyper import Hyper
from gyoji.policies.model import MODEL_FILE, WEIGHTS_FILE

type Tensors = dict[str, Array]
type Snapshot = dict[str, bytes]
"""The contents of a policy's files by file name, as they would be stored."""


class Learner[H: Hyper](ABC):
    """The base class of algorithms, which improve one policy in rounds.

    The training loop handles budgets, validation and checkpoints.
    """

    KEEPS_EARLIER_ON_TIE: ClassVar[bool] = False
    """Whether a tie in score keeps the earlier checkpoint, not the later, more trained one."""

    def __init__(self, context: TrainingContext, hyper: H) -> None:
        """Store the run's `context` and its hyper-parameters `hyper`. Must run no simulation."""
        self.context = context
        self.hyper = hyper

    @property
    def card(self) -> Card:
        """The policy's card, before the loop adds the training record and the scores."""
        return self.context.card

    @abstractmethod
    def train_round(self, progress: float) -> None:
        """Run a round of episodes, and update the policy.

        `progress` is the spent fraction of the budget, from 0 to 1.
        """

    @abstractmethod
    def export_model(self) -> bytes:
        """Return the content of the policy's main file, usually an ONNX model.

        The same bytes are validated and served.
        """

    def snapshot(self) -> Snapshot:
        """Return the policy's files. Their names determine its kind: see `policies.stored`."""
        weights = serialize_tensors(self.get_weights())
        return {MODEL_FILE: self.export_model(), WEIGHTS_FILE: weights}

    def incumbents(self) -> list[Snapshot]:
        """Return the policies to validate before training, so that nothing worse is stored."""
        return []

    @abstractmethod
    def get_weights(self) -> Tensors:
        """Return the arrays that are stored with the model, from which fine-tuning starts."""

    def accepts_weights(self, weights: Tensors) -> bool:
        """Return whether `weights` has the same names and shapes as `get_weights()`."""
        return _get_shapes(weights) == _get_shapes(self.get_weights())

    @abstractmethod
    def load_weights(self, weights: Tensors) -> None:
        """Replace the policy's arrays by `weights`, which have passed `accepts_weights`."""

    def get_state(self) -> Tensors:
        """Return the arrays to checkpoint besides the weights, such as the optimizer's moments."""
        return {}

    def load_state(self, state: Tensors) -> None:  # noqa: B027 (optional hook)
        """Restore `state`, a result of `get_state`. Called after `load_weights`."""


def serialize_tensors(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    """Return a safetensors file that holds `tensors`, with `metadata` in its header."""
    # safetensors ignores strides, so it would corrupt an array that is not in C order.
    return save({name: np.asarray(array, order="C") for name, array in tensors.items()}, metadata)


def add_prefix(prefix: str, tensors: Mapping[str, Array]) -> Tensors:
    """Return `tensors` with each name changed to `prefix/name`."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: Mapping[str, Array]) -> Tensors:
    """Return the entries of `tensors` that are named `prefix/name`, keyed by `name`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def _get_shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}
