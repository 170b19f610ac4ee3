"""The allow-list of policy classes, `policy_kwargs` and tensors that are converted exactly."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from gyoji.core.errors import InvalidInputError
from gyoji.learn.sb3.export import DEFAULT_BATCH_NORM_EPS
from gyoji.learn.sb3.saved import SavedModel

_ARS_MLP_POLICY = "sb3_contrib.ars.policies.ARSPolicy"
_ARS_LINEAR_POLICY = "sb3_contrib.ars.policies.ARSLinearPolicy"
_DEFAULT_ACTIVATIONS = {
    "stable_baselines3.common.policies.ActorCriticPolicy": "Tanh",
    "sb3_contrib.common.maskable.policies.MaskableActorCriticPolicy": "Tanh",
    "sb3_contrib.common.recurrent.policies.RecurrentActorCriticPolicy": "Tanh",
    "stable_baselines3.dqn.policies.DQNPolicy": "Relu",
    "stable_baselines3.sac.policies.SACPolicy": "Relu",
    "stable_baselines3.td3.policies.TD3Policy": "Relu",
    "sb3_contrib.qrdqn.policies.QRDQNPolicy": "Relu",
    "sb3_contrib.tqc.policies.TQCPolicy": "Relu",
    "sb3_contrib.crossq.policies.CrossQPolicy": "Relu",
    _ARS_MLP_POLICY: "Relu",
    _ARS_LINEAR_POLICY: "Relu",
}
"""The supported policy classes, with the ONNX operator of their default `activation_fn`."""
_ACTIVATIONS = {
    "Tanh": "Tanh",
    "ReLU": "Relu",
    "LeakyReLU": "LeakyRelu",
    "ELU": "Elu",
    "Sigmoid": "Sigmoid",
}
"""The ONNX operator for each of torch's classes."""
_FLATTEN_EXTRACTOR = "<class 'stable_baselines3.common.torch_layers.FlattenExtractor'>"

_IGNORED_OPTIONS = {
    # These are inferred from the tensors' names and shapes.
    *("net_arch", "with_bias", "batch_norm", "n_quantiles", "lstm_hidden_size", "n_lstm_layers"),
    # These affect only initialisation, the update or the critic.
    *("ortho_init", "log_std_init", "optimizer_class", "optimizer_kwargs", "n_critics"),
    *("batch_norm_momentum", "renorm_warmup_steps", "shared_lstm", "enable_critic_lstm"),
    # These affect only gSDE, images or a features extractor with parameters; all are rejected.
    *("full_std", "use_expln", "clip_mean", "normalize_images", "share_features_extractor"),
}
_IGNORED_LSTM_OPTIONS = {"bias", "dropout"}
"""`bias` is inferred from the tensors, and `dropout` is off in `predict`."""
_KNOWN_TENSOR = re.compile(
    r"log_std$|(action_net|value_net|mlp_extractor\.(policy|value)_net|lstm_(actor|critic)"
    r"|(q_net|quantile_net)\.(q_net|quantile_net)|actor\.(latent_pi|mu|log_std)|critic"
    r"|\w+_target)\."
)
_parse_bool = TypeAdapter(bool).validate_python


@dataclass
class PolicyOptions:
    """The options that change the action, and cannot be inferred from the tensors."""

    activation: str
    squash_output: bool
    batch_norm_eps: float = DEFAULT_BATCH_NORM_EPS


def read_policy_options(model: SavedModel) -> PolicyOptions:
    """Return the options of `model`.

    Raises:
        InvalidInputError: Its policy class, an option or a tensor is not on the allow-list.
    """
    policy_class = model.load_attribute("policy_class").qualified_name
    if policy_class not in _DEFAULT_ACTIVATIONS:
        module = model.attributes["policy_class"].get("__module__")
        name = f"a class of {module}" if policy_class.startswith("cloudpickle") else policy_class
        raise _build_unsupported_error(f"policy_class ({name})")
    if model.attributes.get("use_sde"):
        raise _build_unsupported_error("use_sde=True (gSDE)")
    options = PolicyOptions(_DEFAULT_ACTIVATIONS[policy_class], policy_class == _ARS_MLP_POLICY)
    for name, value in model.attributes["policy_kwargs"].items():
        if name == "activation_fn":
            options.activation = _get_activation(value)
        elif name == "batch_norm_eps":
            options.batch_norm_eps = float(value)
        elif name == "squash_output" and policy_class in (_ARS_MLP_POLICY, _ARS_LINEAR_POLICY):
            options.squash_output = _parse_bool(value)
        elif not _is_ignorable_option(name, value):
            raise _build_unsupported_error(f"policy_kwargs {name}={str(value)[:200]}")
    for name in model.tensors:
        if not _KNOWN_TENSOR.match(name):
            raise _build_unsupported_error(f"tensor {name[:200]}")
    return options


def _is_ignorable_option(name: str, value: Any) -> bool:
    """Return whether the conversion can ignore the option `name` when it has `value`."""
    match name:
        case ":type:" | ":serialized:":
            return True
        case "use_sde" | "squash_output" | "features_extractor_kwargs":
            return not value
        case "features_extractor_class":
            return bool(value == _FLATTEN_EXTRACTOR)
        case "lstm_kwargs":
            return not value or set(value) <= _IGNORED_LSTM_OPTIONS
    return name in _IGNORED_OPTIONS


def _get_activation(class_repr: str) -> str:
    for name, operator in _ACTIVATIONS.items():
        if class_repr == f"<class 'torch.nn.modules.activation.{name}'>":
            return operator
    raise _build_unsupported_error(
        f"activation_fn={class_repr[:200]}, which is not one of torch's {', '.join(_ACTIVATIONS)},"
    )


def _build_unsupported_error(subject: str) -> InvalidInputError:
    return InvalidInputError(
        f"file: {subject} cannot be converted exactly; export the model to ONNX, and import that"
    )
