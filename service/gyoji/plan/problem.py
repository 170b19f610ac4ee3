"""The generative model that planners and filters use, and the decorators that compile it."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from numba.core.errors import NumbaError
from numba.extending import is_jitted, register_jitable, typeof_impl
from numpy.random import Generator

from gyoji.core.arrays import Array, to_numeric_array
from gyoji.core.errors import InvalidInputError

MAX_ACTIONS = 1024

type StepFunction = Callable[[Array, int, Generator, Array, Array, Array], tuple[float, bool]]
type LogLikelihoodFunction = Callable[[Array, int, Array, Array, Array], float]
type ForbidFunction = Callable[[Array, Array, Array], None]
type EstimateFunction = Callable[[Array, int, Generator, Array], float]


def kernel[F: Callable[..., object]](function: F) -> F:
    """Compile `function` with numba at its first call, for use by Python code or a planner.

    The machine code is cached on disk until a `.py` file in the directory of `function` changes.
    """
    dispatcher: Any = numba.njit(function, error_model="numpy")
    # Without a writable cache directory or a source file, each process compiles its own copy.
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
        # Numba checks only the function's own file, and would miss a change to one of its helpers.
        source_directory = Path(function.__code__.co_filename).parent
        dispatcher._cache._cache_file._source_stamp = _hash_sources(source_directory)
    return cast(F, dispatcher)


def helper[F: Callable[..., object]](function: F) -> F:
    """Make `function` callable from the kernels in its directory.

    It must neither allocate nor return an array: it is compiled without reference counting, which
    would cost more than the arithmetic.
    """
    register: Any = register_jitable
    return cast(F, register(_nrt=False, error_model="numpy")(function))


@cache
def _hash_sources(directory: Path) -> str:
    sources = (path.read_bytes() for path in sorted(directory.glob("*.py")) if path.is_file())
    return hashlib.sha256(b"".join(sources)).hexdigest()


@kernel
def _forbid_nothing(state: Array, constants: Array, allowed: Array) -> None:
    pass


@kernel
def _estimate_zero(states: Array, steps_left: int, rng: Generator, constants: Array) -> float:
    return 0.0


@kernel
def _ignore_observation(
    state: Array, action: int, next_state: Array, observation: Array, constants: Array
) -> float:
    return 0.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem:
    """A Markov decision process, fully or partially observable, defined by a simulator.

    Each function must be decorated with `kernel`. Compiled code does not check array bounds.

    Attributes:
        state_size: The length of a state, which is a vector of floats.
        observation_size: The length of an observation, which is a vector of floats.
        actions: The number of actions, which are numbered from 0.
        discount: The discount factor per step, in (0, 1].
        step: `(state, action, rng, constants, next_state, observation) -> (reward, ended)`.
            Samples one transition and writes it to `next_state` and `observation`.
        log_likelihood: `(state, action, next_state, observation, constants) -> float`. Returns the
            log density of `observation`, and copies its exactly observed parts to `next_state`.
        forbid: `(state, constants, allowed) -> None`. Clears the flags of invalid actions in
            `allowed`, but never all of them.
        estimate: `(states, steps_left, rng, constants) -> float`. Returns the value of a leaf, for
            example from a rollout or a table, and may overwrite `states`. That array has one row,
            or with `PftDpw` one row per equally likely particle.
        constants: Problem-specific numbers, passed to each function as one flat vector.

    Raises:
        InvalidInputError: If a size or `discount` is out of range, or a function is not a kernel.
    """

    state_size: int
    observation_size: int = 0
    actions: int
    discount: float
    step: StepFunction
    log_likelihood: LogLikelihoodFunction = _ignore_observation
    forbid: ForbidFunction = _forbid_nothing
    estimate: EstimateFunction = _estimate_zero
    constants: Array = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        if self.state_size < 1 or self.observation_size < 0:
            raise InvalidInputError(
                "state_size: must be at least 1, and observation_size at least 0"
            )
        if not 1 <= self.actions <= MAX_ACTIONS:
            raise InvalidInputError(f"actions: must be from 1 to {MAX_ACTIONS}")
        if not 0 < self.discount <= 1:
            raise InvalidInputError("discount: must be above 0 and at most 1")
        for name in _SIGNATURES:
            if not is_jitted(getattr(self, name)):
                raise InvalidInputError(f"{name}: must be decorated with gyoji.plan.kernel")

    @cached_property
    def compiled(self) -> CompiledProblem:
        """The problem as a `CompiledProblem`, which kernels accept as an argument.

        Raises:
            InvalidInputError: If one of its functions cannot be compiled.
        """
        # Explicit signatures stop numba from inferring an integer type for an integer reward.
        for name, signature in _SIGNATURES.items():
            try:
                getattr(self, name).compile(signature)
            except (NumbaError, TypeError) as error:
                raise InvalidInputError(f"{name}: cannot be compiled: {error}") from error
        constants = np.array(self.constants, np.float64).ravel()
        functions = self.step, self.log_likelihood, self.forbid, self.estimate
        return CompiledProblem(*functions, constants, float(self.discount))

    def check_states(self, states: object, name: str = "belief") -> Array:
        """Return `states`, one state or several, as a new array of shape (count, state_size).

        Raises:
            InvalidInputError: If the shape or a value is invalid. The message starts with `name`.
        """
        rows = np.array(to_numeric_array(name, states), np.float64, order="C", ndmin=2)
        if rows.shape[1:] != (self.state_size,) or not len(rows):
            raise InvalidInputError(
                f"{name}: must be one or more rows of {self.state_size} numbers"
            )
        return rows

    def check_action(self, action: int) -> int:
        """Return `action` as an int, or raise `InvalidInputError` if it is out of range."""
        if action not in range(self.actions):
            raise InvalidInputError(f"action: must be an integer from 0 to {self.actions - 1}")
        return int(action)

    def simulate(
        self, state: object, action: int, rng: Generator
    ) -> tuple[Array, Array, float, bool]:
        """Sample one transition from `state`, of shape (state_size,), under `action`, using `rng`.

        Returns:
            The next state with shape (state_size,), the observation with shape (observation_size,),
            the reward, and whether the episode has ended.

        Raises:
            InvalidInputError: If `state` or `action` is invalid.
        """
        next_state, observation = np.zeros(self.state_size), np.zeros(self.observation_size)
        arguments = self.check_states(state, "state")[0], self.check_action(action), rng
        reward, ended = self.step(*arguments, self.compiled.constants, next_state, observation)
        return next_state, observation, reward, ended


class CompiledProblem(NamedTuple):
    """A `Problem` as a tuple of function pointers, so one compiled search serves all problems."""

    step: StepFunction
    log_likelihood: LogLikelihoodFunction
    forbid: ForbidFunction
    estimate: EstimateFunction
    constants: Array
    discount: float


_types: Any = numba.types  # Numba's type constructors have no annotations.
_VECTOR, _FLOAT, _INT = _types.float64[::1], _types.float64, _types.int64
_RNG = _types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
_SIGNATURES = {
    "step": _types.Tuple((_FLOAT, _types.boolean))(_VECTOR, _INT, _RNG, *[_VECTOR] * 3),
    "log_likelihood": _FLOAT(_VECTOR, _INT, *[_VECTOR] * 3),
    "forbid": _types.none(_VECTOR, _VECTOR, _types.boolean[::1]),
    "estimate": _FLOAT(_types.float64[:, ::1], _INT, _RNG, _VECTOR),
}
_FIELD_TYPES = [*map(_types.FunctionType, _SIGNATURES.values()), _VECTOR, _FLOAT]
_COMPILED_PROBLEM_TYPE = _types.NamedTuple(_FIELD_TYPES, CompiledProblem)
typeof_impl.register(CompiledProblem, lambda *_: _COMPILED_PROBLEM_TYPE)
