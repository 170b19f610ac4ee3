"""One cluster serves all the checks, in order: the last kills a node."""

import os
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from gyoji.core.card import Card
from gyoji.core.episode import Rollout, RolloutCallback
from gyoji.core.errors import InvalidInputError, UnavailableError
from gyoji.core.policy import Policy
from gyoji.evaluation.compare import evaluate_policies
from gyoji.evaluation.schemas import EvaluateRequest
from gyoji.learn.request import TrainRequest
from gyoji.learn.training import train_policy
from gyoji.policies.baselines import Random
from gyoji.workers.executor import LocalExecutor, open_executor
from gyoji.workers.pool import get_shared_pool
from gyoji.workers.scenario_import import import_scenario
from gyoji_scenarios.ring import ring
from tests.support.cluster import run_cluster
from tests.support.toy import toy
from tests.support.uploads import CASES
from tests.support.waiting import wait_until

SHORT_PARAMS = {"horizon_s": 10, "length_m": 230}


class LocationCallback(RolloutCallback):
    """Returns the name of the node that ran the episode, and the path of its network."""

    def on_step(self, task, step):
        pass

    def get_result(self, task):
        return Path(os.environ["HOME"]).name, task.setup.network


def build_rollouts(scenario, count, overrides=SHORT_PARAMS, callback=None):
    params, policy = scenario.params.parse(overrides), Random()
    return [Rollout(scenario, params, seed, policy, callback) for seed in range(count)]


def test_a_wrong_address_is_rejected_immediately():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with (
            pytest.raises(UnavailableError, match="cannot connect to a cluster"),
            open_executor(ray_address=address),
        ):
            pass
    with pytest.raises(InvalidInputError, match="HOST:PORT"), open_executor(ray_address="local"):
        pass


@pytest.mark.timeout(900)
def test_two_nodes_match_the_local_pool(catalog, pool, subtests, caplog):
    local = LocalExecutor(pool)
    with run_cluster() as cluster, open_executor(ray_address=cluster.address) as remote:
        assert remote.worker_count == 2
        for check in CHECKS:
            with subtests.test(check.__name__):
                check(cluster=cluster, remote=remote, local=local, catalog=catalog, caplog=caplog)


def check_evaluation_matches_local(remote, local, catalog, **_):
    policies = ["follower-stopper", "random"]
    request = EvaluateRequest(scenario="ring", params=SHORT_PARAMS, policies=policies, episodes=4)
    request = request.model_copy(update={"detail": False})
    assert evaluate_policies(request, catalog, remote) == evaluate_policies(request, catalog, local)


def check_training_matches_local(remote, local, catalog, **_):
    hyper = {"validations": 1, "validation_episodes": 1, "scoring_episodes": 1}
    request = TrainRequest(
        scenario="ring", algo="cmaes", params=SHORT_PARAMS, hyper=hyper, decisions=1
    )
    remote_card, local_card = (
        train_policy(request, catalog, executor) for executor in (remote, local)
    )
    assert catalog.export_policy(remote_card.ref) == catalog.export_policy(local_card.ref)


def check_nodes_copy_uploads(cluster, remote, local, catalog, **_):
    import_scenario(get_shared_pool(), catalog, "mine", [CASES / "plain"])
    rollouts = build_rollouts(
        catalog.get_scenario("mine"), 4, {"horizon_s": 100}, LocationCallback()
    )
    results = list(remote.run_rollouts(rollouts))
    assert [result.metrics for result in results] == [
        result.metrics for result in local.run_rollouts(rollouts)
    ]
    networks = dict(result.callback_result for result in results)
    assert networks.keys() == {"node0", "node1"}
    for node, network in networks.items():
        assert network.resolve().is_relative_to(cluster.directory.resolve() / node)


def check_error_keeps_its_class(remote, **_):
    [rollout] = build_rollouts(ring, 1)
    incompatible = replace(rollout, policy=IncompatiblePolicy())
    with pytest.raises(InvalidInputError, match="is for other scenarios"):
        list(remote.run_rollouts([incompatible]))


def check_failing_policy_is_isolated(remote, local, catalog, **_):
    catalog.stored_policies.add_model(Card(name="broken", kind="uploaded"), b"not a model")
    options = {"policies": ["broken", "random"], "episodes": 8, "detail": False}
    request = EvaluateRequest(scenario="ring", params=SHORT_PARAMS, **options)
    evaluation = evaluate_policies(request, catalog, remote)
    assert (list(evaluation.failed), list(evaluation.results)) == (["broken"], ["random"])
    assert evaluation == evaluate_policies(request, catalog, local)


def check_killed_actor_leaves_no_file(cluster, **_):
    """Ray kills the actors when their driver dies, as the driver of a cancelled job does."""
    import ray

    from gyoji.workers.cluster import NodeActor, start_actors

    def list_scratch_directories():
        return set(cluster.directory.glob("node*/tmp/gyoji-*"))

    before, [node] = list_scratch_directories(), start_actors(1)
    node.start_call(NodeActor.get_layout, toy, toy.params()).get_result()
    assert list_scratch_directories() > before
    ray.kill(node.actor)
    wait_until(lambda: list_scratch_directories() == before, 30)


def check_lost_node_loses_no_result(cluster, remote, local, caplog, **_):
    rollouts, results = build_rollouts(ring, 8), []
    for result in remote.run_rollouts(rollouts):
        results.append(result)
        cluster.kill_node(1)
    assert "lost the Ray node" in caplog.text
    assert [result.metrics for result in results] == [
        result.metrics for result in local.run_rollouts(rollouts)
    ]


class IncompatiblePolicy(Policy):
    card = Card(name="incompatible", family="other")


CHECKS = (
    check_evaluation_matches_local,
    check_training_matches_local,
    check_nodes_copy_uploads,
    check_error_keeps_its_class,
    check_failing_policy_is_isolated,
    check_killed_actor_leaves_no_file,
    check_lost_node_loses_no_result,
)
