"""The loop that every algorithm shares."""

import pytest

from gyoji.core.episode import SCORING_SEEDS, TRAINING_SEEDS, VALIDATION_SEEDS
from gyoji.core.errors import ConflictError, InvalidInputError, NotFoundError
from gyoji.learn.progress import CHECKPOINT_FILE
from gyoji.learn.request import TrainRequest, check_request
from gyoji.workers.executor import LocalExecutor
from tests.support.cli import run_gyoji, run_gyoji_json

CMAES = {"population": 4, "episodes": 1}
PPO = {"hidden": [8], "episodes": 1, "n_epochs": 4, "learning_rate": 0.02, "gamma": 0.5}


class InterruptedRunError(Exception):
    pass


def interrupt_after_first_checkpoint(progress):
    if progress.curve and progress.stage == "training":
        raise InterruptedRunError


def get_curve(progress):
    return [(point.decisions, point.score) for point in progress.curve]


@pytest.mark.parametrize(("algo", "hyper", "decisions"), [("cmaes", CMAES, 520), ("ppo", PPO, 120)])
def test_a_run_resumed_on_other_workers_equals_an_uninterrupted_run(
    train, catalog, tmp_path, algo, hyper, decisions
):
    request = {"algo": algo, "decisions": decisions, "params": {"actions": "box"}}
    request["hyper"] = hyper | {"validations": 3}
    expected, reports = [], []
    uninterrupted = train(expected.append, **request)
    with pytest.raises(InterruptedRunError):
        train(interrupt_after_first_checkpoint, tmp_path, **request)
    assert len(catalog.list_versions(uninterrupted.name)) == 1

    resumed = train(reports.append, tmp_path, workers=1, **request)

    assert reports[0].decisions > 0
    assert get_curve(reports[-1]) == get_curve(expected[-1])
    assert catalog.export_policy(resumed.ref) == catalog.export_policy(uninterrupted.ref)
    assert resumed.training.cost.decisions == uninterrupted.training.cost.decisions


def test_an_off_policy_run_resumes(train, tmp_path):
    hyper = {"hidden": [8], "episodes": 1, "learning_starts": 1, "validations": 2}
    request = {"algo": "sac", "decisions": 80, "params": {"actions": "box"}, "hyper": hyper}
    with pytest.raises(InterruptedRunError):
        train(interrupt_after_first_checkpoint, tmp_path, **request)
    assert train(checkpoint_directory=tmp_path, **request).training.cost.episodes == 2 + 2 + 2


def test_a_checkpoint_is_rejected_once_its_scenario_has_changed(train, tmp_path):
    request = {"algo": "cmaes", "decisions": 520, "hyper": CMAES | {"validations": 3}}
    with pytest.raises(InterruptedRunError):
        train(interrupt_after_first_checkpoint, tmp_path, **request)
    with pytest.raises(ConflictError, match="has changed"):
        train(checkpoint_directory=tmp_path, params={"history": 2}, **request)


def test_divergence_is_reported_even_if_torch_raises_first(train, monkeypatch):
    from gyoji.learn.sb3.off_policy import SacLearner

    update = SacLearner.update_networks

    def update_with_nan(learner, steps):
        learner.model.actor.mu.weight.data.fill_(float("nan"))
        update(learner, steps)

    monkeypatch.setattr(SacLearner, "update_networks", update_with_nan)
    with pytest.raises(InvalidInputError, match="diverged"):
        train(algo="sac", params={"actions": "box"}, hyper={"episodes": 1, "learning_starts": 1})


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda content: content[:-9], lambda content: content[:-9] + b"x" * 9],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_run_with_a_damaged_checkpoint_starts_again(train, catalog, tmp_path, damage):
    request = {"algo": "cmaes", "decisions": 1, "hyper": CMAES}
    expected = train(checkpoint_directory=tmp_path, **request)
    path = tmp_path / CHECKPOINT_FILE
    path.write_bytes(content := damage(path.read_bytes()))

    actual = train(checkpoint_directory=tmp_path, **request)

    assert catalog.export_policy(actual.ref) == catalog.export_policy(expected.ref)
    assert [file.read_bytes() for file in tmp_path.glob("*.damaged-*")] == [content]


def test_a_generation_is_simulated_in_chunks_with_the_same_result(train, catalog, monkeypatch):
    request = {"algo": "cmaes", "decisions": 1, "hyper": {"population": 5, "episodes": 2}}
    expected = train(**request)
    chunk_sizes, roll_out = [], LocalExecutor.run_rollouts

    def record_chunk(executor, rollouts):
        chunk_sizes.append(len(rollouts))
        return roll_out(executor, rollouts)

    monkeypatch.setattr(LocalExecutor, "run_rollouts", record_chunk)
    monkeypatch.setattr("gyoji.learn.context.MIN_ROLLOUT_CHUNK", 3)
    monkeypatch.setattr("gyoji.learn.context._ROLLOUTS_PER_WORKER", 1)
    assert catalog.export_policy(train(**request).ref) == catalog.export_policy(expected.ref)
    assert max(chunk_sizes) == 3


def test_training_validation_and_scoring_use_disjoint_seeds(train, monkeypatch):
    calls, roll_out = [], LocalExecutor.run_rollouts

    def record_seeds(executor, rollouts):
        rollouts = list(rollouts)
        calls.append([rollout.seed for rollout in rollouts])
        return roll_out(executor, rollouts)

    monkeypatch.setattr(LocalExecutor, "run_rollouts", record_seeds)
    card = train(algo="cmaes", decisions=300, hyper=CMAES | {"input_centre": 0, "input_scale": 1})

    first, second, validation, scoring = calls
    assert len(set(first)) == len(set(second)) == 1, "a generation's candidates share their seeds"
    assert first != second
    assert all(seed in TRAINING_SEEDS for seed in first + second)
    assert all(seed in VALIDATION_SEEDS for seed in validation)
    assert all(seed in SCORING_SEEDS for seed in scoring)
    assert card.scores.seeds == scoring
    assert card.training.cost.episodes == sum(map(len, calls))


def test_fine_tuning_keeps_the_initial_policy_if_training_only_degrades_it(train, catalog):
    initial = train(algo="ppo", decisions=120, hyper=PPO, params={"history": 2})
    reports = []
    inverted_reward = {"reward": {"hit": -1}}
    hyper = {"episodes": 1, "learning_rate": 0.05, "gamma": 0.5, "clip_range": 5}
    tuned = train(
        reports.append, from_=initial.ref, decisions=120, params=inverted_reward, hyper=hyper
    )

    before, after = reports[-1].curve
    assert after.score < before.score
    assert catalog.export_policy(tuned.ref) == catalog.export_policy(initial.ref)
    assert (tuned.training.algo, tuned.training.started_from) == ("ppo", initial.ref)
    assert (tuned.params["history"], tuned.training.hyper["hidden"]) == (2, [8])

    with pytest.raises(InvalidInputError, match=r"hidden: must stay \[8\]"):
        train(from_=initial.ref, hyper={"hidden": [9]})
    with pytest.raises(InvalidInputError, match="are incompatible with this algorithm's network"):
        train(from_=initial.ref, algo="dqn")


def test_a_time_limit_alone_ends_the_run(train):
    assert train(algo="cmaes", minutes=1e-6, hyper=CMAES).training.cost.episodes == 1 + 4 + 1 + 2


@pytest.mark.parametrize("algo", ["trpo", "dqn"])
def test_a_round_with_a_single_sample_does_not_fail(train, algo):
    card = train(algo=algo, decisions=2, params={"slots": 1, "steps": 1}, hyper={"episodes": 1})
    assert card.scores.metrics["forbidden"].mean == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algo": "pop"}, "unknown algorithm 'pop'"),
        ({"algo": "ppo", "hyper": {"gamma": 1.5}}, "hyper: gamma: .* less than or equal to 1"),
        ({"algo": "ppo", "hyper": {"gama": 0.9}}, "did you mean 'gamma'"),
        ({"algo": "ppo", "hyper": {"learning_rate": float("nan")}}, "hyper: learning_rate"),
        ({"params": {"lanes": 2}}, "unknown parameter 'lanes'"),
        ({"name": "random"}, "name: 'random' belongs to a built-in"),
        ({"from": "random"}, "baseline"),
        ({"minutes": 0}, "minutes"),
        ({"params": {"slots": 0}}, "no agent to train"),
        (
            {"algo": "sac"},
            "requires box actions, not discrete; choose from cmaes, ppo, trpo, a2c, dqn",
        ),
        ({"algo": "cmaes", "hyper": {"bias": [1, 2]}}, "bias: must be one number or 3, not 2"),
        ({"algo": "cmaes", "hyper": {"inputs": ["que"]}}, "did you mean 'cue'"),
    ],
)
def test_an_invalid_request_is_rejected_and_stores_nothing(train, catalog, options, message):
    with pytest.raises(InvalidInputError, match=message):
        train(**options)
    with pytest.raises(NotFoundError):
        catalog.get_card(f"cue-{options.get('algo', 'ppo')}")


def test_every_recipe_is_valid(catalog):
    recipes = [(s.id, recipe.algo) for s in catalog.list_scenarios() for recipe in s.recipes]
    assert recipes
    for scenario, algo in recipes:
        assert check_request(TrainRequest(scenario=scenario, algo=algo), catalog).algo == algo


def test_the_command_stores_a_policy_with_its_card(catalog):
    settings = ["population=4", "validation_episodes=1", "scoring_episodes=2", "episodes=1"]
    hyper = [argument for item in settings for argument in ("--hyper", item)]
    card = run_gyoji_json("train", "ring", "--decisions", 1, "--set", "horizon_s=4", *hyper)

    assert catalog.get_card("ring-cmaes").model_dump(mode="json") == card
    assert card["training"]["params"]["horizon_s"] == 4
    assert card["training"]["cost"]["simulated_steps"] == 340 * card["training"]["cost"]["episodes"]
    assert "torch" not in card["training"]["libraries"]
    assert (
        "KEY=VALUE" in run_gyoji("train", "ring", "--hyper", "sigma", expect_success=False).stderr
    )
