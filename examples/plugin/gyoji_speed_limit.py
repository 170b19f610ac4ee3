"""A scenario in a package of its own: choose the speed limit before a lane drop."""

from pydantic import Field

from gyoji.core.arrays import Array, Metrics
from gyoji.core.layout import Layout
from gyoji.core.scenario import Scenario
from gyoji.core.spaces import Box, Discrete
from gyoji.core.task import Outcome, Workspace
from gyoji.sumo.build import element, netconvert, write
from gyoji.sumo.engine import Setup
from gyoji.sumo.params import Decision, Horizon, SumoParams
from gyoji.sumo.task import SumoTask

LIMITS = (30.0, 22.0, 14.0)


class SpeedLimitParams(SumoParams):
    REWARD_TERMS = ("speed",)

    inflow_vph: float = Field(2200, gt=0, le=5000)
    decision_s: Decision = 10
    horizon_s: Horizon = 600
    reward: str | dict[str, float] = "speed"


class SpeedLimitTask(SumoTask):
    def __init__(self, _: Scenario, params: SpeedLimitParams, workspace: Workspace) -> None:
        super().__init__(params, workspace, step_s=1.0)
        nodes = [element("node", id=name, x=500 * n, y=0) for n, name in enumerate("abc")]
        edges = [
            element("edge", id="wide", from_="a", to="b", numLanes=2, speed=LIMITS[0]),
            element("edge", id="narrow", from_="b", to="c", numLanes=1, speed=LIMITS[0]),
        ]
        flow = element(
            "flow",
            id="cars",
            from_="wide",
            to="narrow",
            vehsPerHour=params.inflow_vph,
            departLane="free",
        )
        routes = write(workspace.folder / "cars.rou.xml", element("routes", flow))
        self.setup = Setup(network=netconvert(workspace.folder, nodes, edges), routes=(routes,))
        self.horizon_s = params.horizon_s
        self.speeds: list[float] = []
        self.layout = Layout(
            agents=("sign",),
            observation_space=Box(shape=(2,), low=0),
            observation_names=("vehicles", "mean_speed"),
            action_space=Discrete(n=len(LIMITS)),
        )

    def reset(self, seed: int) -> Outcome:
        self.start(self.setup, seed, self.horizon_s)
        return Outcome(time=self.time, observation=self._observe())

    def step(self, action: Array | None) -> Outcome:
        choice = 0 if action is None else action[0]
        self.sumo.edge.setMaxSpeed("wide", LIMITS[choice])
        self.advance(self.decision_steps)
        vehicles, speed = self._observe()
        self.speeds.append(speed)
        return Outcome(
            time=self.time,
            observation=(vehicles, speed),
            reward_terms={"speed": speed},
            applied_action=choice,
            truncated=not self.steps_left,
        )

    def metrics(self) -> Metrics:
        return {"mean_speed": sum(self.speeds) / len(self.speeds), **super().metrics()}

    def _observe(self) -> tuple[int, float]:
        edge = self.sumo.edge
        return edge.getLastStepVehicleNumber("wide"), edge.getLastStepMeanSpeed("wide")


speed_limit = Scenario(
    id="speed-limit",
    description="A variable speed limit before a lane drop.",
    family="speed-limit",
    params=SpeedLimitParams,
    task=SpeedLimitTask,
    objective={"mean_speed": 1.0},
)
