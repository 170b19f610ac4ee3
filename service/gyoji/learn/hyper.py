"""The hyper-parameters of the built-in algorithms. Imports no torch.

For the algorithms of Stable-Baselines3, a field that the library's constructor accepts is passed
to it, and has the library's meaning.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from gyoji.core.params import StrictModel

DEFAULT_INPUT_LIMIT = 10.0
"""Standardized inputs are clipped to ± this, so that an outlier cannot overflow a network."""
MAX_FULL_COVARIANCE_WEIGHTS = 200
"""With more weights, CMA-ES uses a diagonal covariance."""
_INPUT_SCALING = ("input_centre", "input_scale")

HiddenWidths = Annotated[
    tuple[Annotated[int, Field(ge=1, le=1024)], ...],
    Field(max_length=6, description="The width of each hidden layer."),
]
Episodes = Annotated[int, Field(ge=1, le=10_000)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=1, le=1000)]
Positive = Annotated[float, Field(gt=0, le=1000)]
NonNegative = Annotated[float, Field(ge=0, le=1000)]
_Offset = Annotated[float, Field(ge=-1e9, le=1e9)]
_Scale = Annotated[float, Field(ge=1e-9, le=1e9)]
Offsets = _Offset | tuple[_Offset, ...] | None
Scales = _Scale | tuple[_Scale, ...] | None
InputLimit = Annotated[Positive, Field(description="The clipping limit of scaled inputs.")]
Discount = Annotated[Fraction, Field(description="The discount factor per decision.")]
BatchSize = Annotated[int, Field(ge=2, le=100_000, description="Samples per gradient step.")]


class Hyper(StrictModel):
    """The hyper-parameters of the training loop, to which a subclass adds an algorithm's own.

    The server validates them on submission, so the subclass's module must be quick to import.
    """

    NETWORK: ClassVar[tuple[str, ...]] = ()
    """The fields that define the network. Fine-tuning inherits them from the initial policy."""

    validations: Count = Field(
        8, description="The number of evenly spaced checkpoints to validate."
    )
    validation_episodes: Episodes = Field(4, description="Validation episodes per checkpoint.")
    scoring_episodes: Episodes = Field(6, description="Episodes for the scores on the card.")


class NetworkHyper(Hyper):
    """The fields shared by the algorithms that train a multilayer perceptron."""

    NETWORK: ClassVar[tuple[str, ...]] = ("hidden", "activation", "input_limit")

    hidden: HiddenWidths = (64, 64)
    activation: Literal["tanh", "relu"] = "relu"
    input_limit: InputLimit = DEFAULT_INPUT_LIMIT
    learning_rate: Rate = 1e-3
    anneal: bool = Field(False, description="Lower the learning rate to 0 over the budget.")
    episodes: Episodes = Field(2, description="Episodes per round, which run in parallel.")

    def compute_learning_rate(self, progress: float) -> float:
        """Return the learning rate when the fraction `progress` of the budget is spent."""
        return self.learning_rate * (1 - progress * self.anneal)


class PopulationHyper(Hyper):
    """The fields shared by the gradient-free algorithms, which rank candidate policies."""

    hidden: HiddenWidths = ()
    episodes: Episodes = Field(2, description="Episodes per candidate.")
    fitness: Literal["score", "reward"] = Field(
        "score", description="What is maximized: the scenario's objective, or the sum of rewards."
    )


class CmaHyper(PopulationHyper):
    """The hyper-parameters of `cmaes`.

    The outputs are `bias + output_scale × network((inputs − input_centre) / input_scale)`: a score
    for each choice, then each continuous value. The network's output starts at zero. A scalar in
    place of a list applies to every element.
    """

    NETWORK = ("hidden", "inputs", *_INPUT_SCALING, "input_limit", "output_scale", "bias")

    sigma: float = Field(0.3, gt=0, le=100, description="The weights' initial standard deviation.")
    population: int = Field(10, ge=4, le=10_000, description="Candidates in a generation.")
    inputs: tuple[str, ...] | None = Field(
        None, min_length=1, description="The names of the features to use; null for all."
    )
    input_centre: Offsets = Field(
        None, description="The offset subtracted from the inputs. Null: their measured mean."
    )
    input_scale: Scales = Field(
        None, description="The divisor of the inputs. Null: their measured standard deviation."
    )
    input_limit: InputLimit = DEFAULT_INPUT_LIMIT
    output_scale: Scales = Field(
        None, description="The output multiplier. Null: 1 for a choice, half the range for a value."
    )
    bias: Offsets = Field(
        None,
        description="The output offset. Null: 0 for a choice, the range's midpoint for a value.",
    )


class ArsHyper(NetworkHyper, PopulationHyper):
    """The hyper-parameters of `ars`."""

    hidden: HiddenWidths = ()
    learning_rate: Rate = 0.02
    n_delta: Count = Field(4, description="Directions sampled in a round, each with both signs.")
    n_top: Count | None = Field(
        None, description="The number of best directions to use; null for all."
    )
    delta_std: Positive = 0.05


class OnPolicyHyper(NetworkHyper):
    """The fields shared by the on-policy actor-critic algorithms."""

    NETWORK: ClassVar[tuple[str, ...]] = (*NetworkHyper.NETWORK, "action_scale", *_INPUT_SCALING)

    activation: Literal["tanh", "relu"] = "tanh"
    episodes: Episodes = 4
    gamma: Discount = 0.99
    gae_lambda: Fraction = 0.95
    action_scale: Positive = Field(
        1.0, description="The action offset for a network output of 1, in half action ranges."
    )
    input_centre: Offsets = Field(
        None, description="The offset subtracted from the inputs. Null: their running mean."
    )
    input_scale: Scales = Field(
        None, description="The divisor of the inputs. Null: their running standard deviation."
    )
    log_std_init: float = Field(
        -0.5, ge=-20, le=2, description="The log of the initial std, in network output units."
    )


class A2cHyper(OnPolicyHyper):
    """The hyper-parameters of `a2c`."""

    learning_rate: Rate = 7e-4
    ent_coef: NonNegative = 0.0
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive = 0.5
    normalize_advantage: bool = True


class PpoHyper(A2cHyper):
    """The hyper-parameters of `ppo` and `maskable-ppo`."""

    learning_rate: Rate = 3e-4
    batch_size: BatchSize = 256
    n_epochs: Count = 10
    clip_range: Positive = 0.2
    target_kl: Positive | None = None


class RecurrentPpoHyper(PpoHyper):
    """The hyper-parameters of `recurrent-ppo`."""

    NETWORK = (*PpoHyper.NETWORK, "lstm_hidden_size")

    lstm_hidden_size: int = Field(64, ge=1, le=1024)


class TrpoHyper(OnPolicyHyper):
    """The hyper-parameters of `trpo`. `learning_rate` and `batch_size` apply to the critic."""

    batch_size: BatchSize = 256
    target_kl: Positive = 0.01
    cg_max_steps: Count = 15
    cg_damping: Positive = 0.1
    n_critic_updates: Count = 10


class OffPolicyHyper(NetworkHyper):
    """The fields shared by the algorithms that learn from a replay buffer."""

    gamma: Discount = 0.99
    batch_size: BatchSize = 128
    buffer_size: int = Field(
        200_000, ge=1, le=10**7, description="The replay capacity in samples, limited to 2 GB."
    )
    learning_starts: int = Field(
        500, ge=1, le=10**7, description="The number of samples to collect before the first update."
    )
    updates_per_decision: float = Field(
        0.25, gt=0, le=100, description="Gradient steps per env step."
    )
    tau: Rate = Field(0.01, description="The Polyak coefficient of the target networks.")


class EpsilonGreedyHyper(OffPolicyHyper):
    """The hyper-parameters of `iql`, and the base of DQN's: ε-greedy with a linear schedule."""

    exploration_initial_eps: Fraction = 1.0
    exploration_final_eps: Fraction = 0.05
    exploration_fraction: Rate = Field(
        0.3, description="The fraction of the budget over which ε decays."
    )

    def compute_epsilon(self, progress: float) -> float:
        """Return ε when the fraction `progress` of the budget is spent."""
        initial, final = self.exploration_initial_eps, self.exploration_final_eps
        return initial + (final - initial) * min(1.0, progress / self.exploration_fraction)


class DqnHyper(EpsilonGreedyHyper):
    """The hyper-parameters of `dqn`."""

    max_grad_norm: Positive = 10.0


class QrDqnHyper(DqnHyper):
    """The hyper-parameters of `qrdqn`."""

    NETWORK = (*DqnHyper.NETWORK, "n_quantiles")

    n_quantiles: int = Field(25, ge=1, le=200)


class SacHyper(OffPolicyHyper):
    """The hyper-parameters of `sac`."""

    ent_coef: Literal["auto"] | NonNegative = "auto"
    initial_ent_coef: Positive = Field(0.05, description="The initial value if `ent_coef` is auto.")


class TqcHyper(SacHyper):
    """The hyper-parameters of `tqc`. Each of its two critics has 25 quantiles."""

    top_quantiles_to_drop_per_net: int = Field(2, ge=0, le=24)


class CrossQHyper(SacHyper):
    """The hyper-parameters of `crossq`. It has no target network, so `tau` is fixed."""

    tau: float = Field(1.0, ge=1, le=1)
    policy_delay: Count = 3


class DdpgHyper(OffPolicyHyper):
    """The hyper-parameters of `ddpg`."""

    noise: Positive = Field(0.2, description="The exploration noise's std, in half action ranges.")


class Td3Hyper(DdpgHyper):
    """The hyper-parameters of `td3`."""

    policy_delay: Count = 2
    target_policy_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5


class MaddpgHyper(OffPolicyHyper):
    """The hyper-parameters of `maddpg`. `learning_rate` applies to the critics."""

    actor_rate_share: Rate = Field(
        0.3, description="The ratio of the actors' learning rate to the critics'."
    )
    noise: float = Field(0.2, gt=0, le=10, description="Exploration std, in half action ranges.")
    output_penalty: float = Field(
        1e-3,
        ge=0,
        le=100,
        description="The penalty weight on the actors' squared outputs, to limit saturation.",
    )


class LookaheadHyper(Hyper):
    """The hyper-parameters of `graph-lookahead`."""

    NETWORK = ("width", "order")

    width: int = Field(32, ge=4, le=256, description="The embedding size of movements and phases.")
    order: int = Field(
        1, ge=0, le=5, description="The Chebyshev order K: the receptive field in junctions."
    )
    teacher: str | None = Field(
        None, description="The baseline to imitate first, and then to regularize towards."
    )
    imitation_rounds: int = Field(8, ge=1, le=10_000)
    episodes: Episodes = Field(2, description="Episodes per round, which run in parallel.")
    lookahead_s: float = Field(
        40, ge=1, le=600, description="The simulated duration of a fork in seconds."
    )
    caution: NonNegative = Field(8, description="The weight of the imitation loss.")
    learning_rate: Rate = 2e-3
    batch_size: BatchSize = 512
    epochs: int = Field(8, ge=1, le=100, description="Passes over the dataset in each fit.")


class TimingHyper(Hyper):
    """The hyper-parameters of `timing-plan`.

    Episodes dominate its cost, so it defaults to fewer validation episodes than other algorithms.
    """

    validations: int = Field(
        4, ge=1, le=1000, description="The number of evenly spaced checkpoints to validate."
    )
    validation_episodes: Episodes = Field(3, description="Validation episodes per checkpoint.")
    pairs: int = Field(
        3, ge=1, le=500, description="The number of antithetic perturbation pairs per round."
    )
    max_cycle_s: float = Field(
        120.0, ge=10, le=600, description="The maximum cycle length in seconds."
    )
    cycles: Literal["best", "common", "separate"] = Field(
        "best",
        description="`common`: one cycle length for all signals. `separate`: one per signal. "
        "`best`: whichever gives the better initial plan.",
    )
