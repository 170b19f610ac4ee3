"""Support for torch learners: seeding, checkpoints of modules and optimizers, and ONNX export."""

import io
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import torch

from gyoji.learn.context import TrainingContext
from gyoji.learn.graph import OPSET_VERSION, build_value_info
from gyoji.learn.hyper import NetworkHyper
from gyoji.learn.learner import Learner, Tensors, add_prefix, select_prefix
from gyoji.learn.normalization import Normalizer

type Optimizers = Mapping[str, torch.optim.Optimizer]


def seed_torch(context: TrainingContext) -> None:
    """Seed the global generators of torch and numpy from `context`, and use one torch thread.

    Later results then depend only on the run's seed and the number of training seeds allocated.
    """
    # More threads would gain little on small networks, and would sum in another order.
    torch.set_num_threads(1)
    seed = int(context.create_rng().integers(2**32))
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)  # Stable-Baselines3 shuffles with numpy's global generator.


def get_module_tensors(module: torch.nn.Module) -> Tensors:
    """Return a copy of the parameters and buffers of `module`."""
    return {name: tensor.numpy().copy() for name, tensor in module.state_dict().items()}


def load_module_tensors(module: torch.nn.Module, tensors: Tensors) -> None:
    """Copy `tensors`, a result of `get_module_tensors`, into `module`."""
    module.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})


def get_optimizer_state(optimizers: Optimizers) -> Tensors:
    """Return the moments and step counts of `optimizers`, keyed by `name/parameter index/key`."""
    return {
        f"{name}/{index}/{key}": value.numpy()
        for name, optimizer in optimizers.items()
        for index, entries in optimizer.state_dict()["state"].items()
        for key, value in entries.items()
    }


def load_optimizer_state(optimizers: Optimizers, state: Tensors) -> None:
    """Copy `state`, a result of `get_optimizer_state`, into `optimizers`."""
    for name, optimizer in optimizers.items():
        entries: defaultdict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for path, array in select_prefix(name, state).items():
            index, key = path.split("/")
            entries[int(index)][key] = torch.tensor(array)
        optimizer.load_state_dict({**optimizer.state_dict(), "state": dict(entries)})


class NetworkLearner[H: NetworkHyper](Learner[H]):
    """A learner whose weights are a torch module and the statistics of a `Normalizer`."""

    module: torch.nn.Module
    """All networks, including critics and targets. The subclass's constructor sets it."""
    optimizers: dict[str, torch.optim.Optimizer]
    """The optimizers, keyed by their names in checkpoints. The subclass's constructor sets it."""

    def __init__(self, context: TrainingContext, hyper: H) -> None:
        """Create the normalizer for `hyper`, and seed torch from `context`.

        The subclass's networks are therefore initialized reproducibly.
        """
        super().__init__(context, hyper)
        self.normalizer = Normalizer(context.layout.observation_space.shape[0], hyper.input_limit)
        seed_torch(context)

    def get_weights(self) -> Tensors:
        """Return the tensors of the module and the statistics of the normalizer."""
        statistics = add_prefix("normaliser", self.normalizer.get_weights())
        return add_prefix("network", get_module_tensors(self.module)) | statistics

    def load_weights(self, weights: Tensors) -> None:
        """Restore the module and the normalizer from `weights`."""
        load_module_tensors(self.module, select_prefix("network", weights))
        self.normalizer.load_weights(select_prefix("normaliser", weights))

    def get_state(self) -> Tensors:
        """Return the optimizers' state. A replay buffer is not saved."""
        return get_optimizer_state(self.optimizers)

    def load_state(self, state: Tensors) -> None:
        """Restore the optimizers from `state`."""
        load_optimizer_state(self.optimizers, state)


class ModuleExporter:
    """Exports a torch module to ONNX. It traces once, and then only replaces the initializers.

    It selects torch's TorchScript exporter. For `graph-lookahead` that takes 0.1 s of CPU, whereas
    the default (dynamo) exporter takes 7 s and 90 MB, and needs onnxscript.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        example_inputs: Mapping[str, torch.Tensor],
        output_names: Sequence[str],
        dynamic_axes: Mapping[str, Sequence[str]],
    ) -> None:
        """Trace `module`, whose `forward` must not branch on its inputs' values or sizes.

        Args:
            module: The network. Later exports read its current parameters and buffers.
            example_inputs: The positional arguments of `forward`, keyed by ONNX input name.
            output_names: The ONNX names of the results of `forward`.
            dynamic_axes: For each input and output, the names of its leading dynamic axes.
        """
        self._module = module
        file = io.BytesIO()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            torch.onnx.export(
                module,
                tuple(example_inputs.values()),
                file,  # type: ignore[arg-type]
                input_names=list(example_inputs),
                output_names=output_names,
                dynamic_axes={name: dict(enumerate(axes)) for name, axes in dynamic_axes.items()},
                opset_version=OPSET_VERSION,
                dynamo=False,
                # Otherwise the exporter folds parameters, and merges those with equal values.
                do_constant_folding=False,
                keep_initializers_as_inputs=True,
            )
        self._model = onnx.load_model_from_string(file.getvalue())
        # The exporter omits unused inputs, and declares the parameters as inputs.
        self._model.graph.ClearField("input")
        for name, tensor in example_inputs.items():
            shape = (*dynamic_axes[name], *tensor.shape[len(dynamic_axes[name]) :])
            self._model.graph.input.append(build_value_info(name, tensor.numpy().dtype.type, shape))

    def export_model(self) -> bytes:
        """Return the ONNX file with the module's current weights."""
        tensors = get_module_tensors(self._module)
        for initializer in self._model.graph.initializer:
            name = initializer.name
            initializer.CopyFrom(onnx.numpy_helper.from_array(tensors[name], name))
        content: bytes = self._model.SerializeToString()
        return content
