"""The hyper-parameters of the routing algorithms. Imports no torch."""

from pydantic import Field

from gyoji.learn.hyper import Hyper


class RoutingHyper(Hyper):
    """The hyper-parameters that all routing algorithms share."""

    NETWORK = ("hidden",)

    episodes: int = Field(28, ge=2, le=4096, description="Episodes simulated for each update.")
    hidden: int = Field(48, ge=4, le=1024, description="The width of the network.")
    learning_rate: float = Field(
        5e-3,
        gt=0,
        le=1,
        description="The initial learning rate; it decays linearly to 0 over the budget.",
    )
    patience: float = Field(
        6.0, ge=1, le=1000, description="A batch's step limit, in multiples of its longest trip."
    )
    gamma: float = Field(0.99, gt=0, le=1, description="The discount factor per step.")
    shaping: float = Field(
        2.0, ge=0, le=1000, description="The shaping reward per step of progress toward the goal."
    )


class DcrlHyper(RoutingHyper):
    """The hyper-parameters of `dcrl`."""

    inner_steps: int = Field(8, ge=1, le=1000, description="Gradient steps for each frozen Q.")
    minibatch: int = Field(512, ge=16, le=65_536, description="Decisions per gradient step.")
    offset: float = Field(
        1.0,
        gt=0,
        le=100,
        description="Added to the standardized advantages; a larger value shrinks the updates.",
    )
    trace: float = Field(0.8, ge=0, le=1, description="λ of the λ-return, per decision.")
    entropy: float = Field(
        0.01, ge=0, le=10, description="The initial weight of the entropy bonus; it decays to 0."
    )


class HybridQHyper(RoutingHyper):
    """The hyper-parameters of `hybrid-q`."""

    inner_steps: int = Field(16, ge=1, le=1000, description="Gradient steps after each batch.")
    minibatch: int = Field(256, ge=16, le=65_536, description="Decisions per gradient step.")
    replay: int = Field(20, ge=1, le=1000, description="The replay buffer's capacity, in batches.")
    exploration: float = Field(
        0.2, ge=0, le=1, description="The initial ε, for the choice and for the pace."
    )
    target_rate: float = Field(0.05, gt=0, le=1, description="The target network's update rate.")
