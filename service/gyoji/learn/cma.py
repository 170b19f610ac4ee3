"""CMA-ES over the weights of one small network that all agents share. Imports no torch."""

from itertools import pairwise

import numpy as np
from cmaes import CMA, SepCMA

from gyoji.core.arrays import Array
from gyoji.core.errors import InvalidInputError, describe_unknown_name
from gyoji.core.layout import Layout
from gyoji.core.spaces import get_continuous_space
from gyoji.learn.context import TrainingContext
from gyoji.learn.experience import collect, concatenate_observations, evaluate_population
from gyoji.learn.graph import Graph
from gyoji.learn.hyper import MAX_FULL_COVARIANCE_WEIGHTS, CmaHyper
from gyoji.learn.learner import Learner, Tensors
from gyoji.learn.normalization import RunningMeanStd, broadcast_hyper

_OPTIMIZER_STATE = ("_C", "_sigma", "_p_sigma", "_pc", "_g")
"""The attributes that the library's optimizer adapts besides its mean. It can only pickle them."""


class FlatNetwork:
    """The tanh perceptron that `CmaHyper` describes, parameterized by one flat vector."""

    def __init__(self, layout: Layout, hyper: CmaHyper) -> None:
        """Compute the layer sizes and the scaling for `layout` and `hyper`.

        Raises:
            InvalidInputError: `hyper` names an unknown input, or has a list of the wrong length.
        """
        self._feature_count = layout.observation_space.shape[0]
        self._action_space = space = layout.action_space
        self.input_columns = _find_columns(layout.observation_names, hyper.inputs)
        size = len(self.input_columns)
        self.input_centre = broadcast_hyper("input_centre", hyper.input_centre, np.zeros(size))
        self.input_scale = broadcast_hyper("input_scale", hyper.input_scale, np.ones(size))
        self._input_limit = hyper.input_limit
        bias, scale = np.zeros(space.choice_count), np.ones(space.choice_count)
        if values := get_continuous_space(space):
            midpoint, half_range = values.center_and_half_range
            bias, scale = np.append(bias, midpoint), np.append(scale, half_range)
        self._bias = broadcast_hyper("bias", hyper.bias, bias)
        self._output_scale = broadcast_hyper("output_scale", hyper.output_scale, scale)
        self._layer_sizes = list(pairwise((size, *hyper.hidden, len(bias))))

    def sample_initial_weights(self, rng: np.random.Generator) -> Array:
        """Sample initial weights, with shape (weight_count,), for which the output equals `bias`.

        The output layer is zero. The hidden layers are sampled with `rng` to break their symmetry.
        """
        layers = [
            rng.normal(0, fan_in**-0.5, fan_out * (fan_in + 1))
            for fan_in, fan_out in self._layer_sizes
        ]
        layers[-1][:] = 0
        return np.concatenate(layers)

    def export_model(self, weights: Array) -> bytes:
        """Return the serialized ONNX policy for `weights`, of shape (weight_count,).

        `weights` concatenates one row-major matrix of shape (outputs, inputs + 1) for each layer,
        whose last column is the bias.
        """
        graph = Graph()
        x = graph.add_input("observation", "agents", self._feature_count)
        x = graph.add_node("Gather", x, self.input_columns, axis=1)
        x = graph.add_standardization(x, self.input_centre, self.input_scale, self._input_limit)
        for depth, (fan_in, fan_out) in enumerate(self._layer_sizes):
            layer, weights = np.split(weights, [fan_out * (fan_in + 1)])
            layer = layer.reshape(fan_out, fan_in + 1)
            x = graph.add_node("Tanh", x) if depth else x
            x = graph.add_linear(x, layer[:, :-1], layer[:, -1])
        outputs = graph.add_affine(x, self._output_scale, self._bias)
        graph.add_action_output(outputs, self._action_space)
        return graph.serialize_model()


class CmaLearner(Learner[CmaHyper]):
    """CMA-ES. A round is a generation, and the policy is the mean of the search distribution."""

    def __init__(self, context: TrainingContext, hyper: CmaHyper) -> None:
        super().__init__(context, hyper)
        self._network = FlatNetwork(context.layout, hyper)
        self._has_input_scaling = hyper.input_centre is not None and hyper.input_scale is not None
        initial_weights = self._network.sample_initial_weights(context.create_rng())
        self._optimizer = self._create_optimizer(initial_weights)

    def train_round(self, progress: float) -> None:
        """Evaluate one generation, and update the search distribution. Ignores `progress`."""
        if not self._has_input_scaling:
            self._measure_input_scaling()
        self._optimizer.reseed_rng(int(self.context.create_rng().integers(2**32)))
        candidates = [self._optimizer.ask() for _ in range(self.hyper.population)]
        models = map(self._network.export_model, candidates)
        fitness = evaluate_population(self.context, self.hyper, models)
        self._optimizer.tell(list(zip(candidates, -fitness, strict=True)))

    def export_model(self) -> bytes:
        """Return the mean of the search distribution as ONNX."""
        return self._network.export_model(self._optimizer.mean)

    def get_weights(self) -> Tensors:
        """Return the mean of the search distribution, and the input scaling.

        `mean` has shape (weight_count,), and `centre` and `scale` have shape (inputs,).
        """
        centre, scale = self._network.input_centre, self._network.input_scale
        return {"mean": self._optimizer.mean, "centre": centre, "scale": scale}

    def load_weights(self, weights: Tensors) -> None:
        """Restart the search from the mean and the input scaling in `weights`."""
        self._network.input_centre, self._network.input_scale = weights["centre"], weights["scale"]
        self._has_input_scaling = True
        self._optimizer = self._create_optimizer(weights["mean"])

    def get_state(self) -> Tensors:
        """Return the covariance, the step size, the evolution paths and the generation count."""
        return {name: np.asarray(getattr(self._optimizer, name)) for name in _OPTIMIZER_STATE}

    def load_state(self, state: Tensors) -> None:
        """Restore the search distribution from `state`."""
        for name in _OPTIMIZER_STATE:
            setattr(self._optimizer, name, state[name][()])

    def _create_optimizer(self, mean: Array) -> CMA | SepCMA:
        optimizer_class = CMA if len(mean) <= MAX_FULL_COVARIANCE_WEIGHTS else SepCMA
        return optimizer_class(mean.copy(), self.hyper.sigma, population_size=self.hyper.population)

    def _measure_input_scaling(self) -> None:
        """Measure `input_centre` and `input_scale` on episodes of the initial policy.

        A value that `hyper` sets is kept.
        """
        network, hyper = self._network, self.hyper
        statistics = RunningMeanStd.create_empty(len(network.input_columns))
        trajectories = collect(self.context, self.card, self.export_model(), hyper.episodes)
        statistics.add_rows(concatenate_observations(trajectories)[:, network.input_columns])
        if hyper.input_centre is None:
            network.input_centre = statistics.mean
        if hyper.input_scale is None:
            network.input_scale = statistics.std
        self._has_input_scaling = True


def _find_columns(names: tuple[str, ...], requested: tuple[str, ...] | None) -> Array:
    """Return the index in `names` of each of `requested`, or all indices if it is None.

    The result has shape (inputs,).
    """
    for name in requested or ():
        if name not in names:
            message = describe_unknown_name("observation", name, names)
            raise InvalidInputError(f"hyper: inputs: {message}")
    return np.array([names.index(name) for name in requested] if requested else range(len(names)))
