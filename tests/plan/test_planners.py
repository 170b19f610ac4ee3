import dataclasses
import subprocess
import sys
from functools import cache, partial

import numpy as np
import pytest

from gyoji.core.errors import InvalidInputError, TooLargeError
from gyoji.plan import (
    Budget,
    Mcts,
    PftDpw,
    Pomcp,
    Pomcpow,
    Problem,
    Qmdp,
    SparseSampling,
    backward_induction,
    kernel,
    tree,
)
from gyoji.plan.examples import light_dark
from gyoji.plan.examples.inventory import warehouse
from gyoji.plan.examples.tiger import LISTEN, OPEN_RIGHT, TIGER

UNIFORM_BELIEF = [[0], [1]]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@kernel
def sell_stock(state, order, rng, constants, next_state, observation):
    if state[0] < 0:
        raise ValueError("negative stock")
    available = state[0] + order
    sold = min(available, (rng.random() < 0.5) + (rng.random() < 0.5))
    next_state[0] = available - sold
    return 8.0 * sold - 4 * (order > 0) - 2 * order - available, False


@kernel
def forbid_overflow(state, constants, allowed):
    for order in range(4):
        allowed[order] = state[0] + order <= 3


@kernel
def return_nan_reward(state, order, rng, constants, next_state, observation):
    return np.nan, True


WAREHOUSE = Problem(state_size=1, actions=4, discount=1, step=sell_stock, forbid=forbid_overflow)


@pytest.mark.parametrize("stock", range(4))
def test_searches_match_the_exact_warehouse_solution(stock, rng):
    exact = backward_induction(warehouse(), 2).action_values[0, stock]
    sparse = SparseSampling(depth=2, width=200).plan(WAREHOUSE, [stock], rng)
    assert sparse.values == pytest.approx(exact, abs=1.2)
    mcts = Mcts(depth=2, exploration=15).plan(WAREHOUSE, [stock], rng, Budget(iterations=50_000))
    assert mcts.action == exact.argmax()
    assert mcts.values.max() == pytest.approx(exact.max(), abs=0.3)
    assert not mcts.visits[4 - stock :].any()


@cache
def compute_tiger_value(left, steps):
    """Return the optimal value over `steps`; `left` is the probability of the left door."""
    if not steps:
        return 0.0
    open_value = 10 - 110 * min(left, 1 - left) + 0.95 * compute_tiger_value(0.5, steps - 1)
    listen_value = -1.0
    for likelihood in (0.85, 0.15):
        probability = left * likelihood + (1 - left) * (1 - likelihood)
        listen_value += (
            0.95 * probability * compute_tiger_value(left * likelihood / probability, steps - 1)
        )
    return max(open_value, listen_value)


@pytest.mark.parametrize("planner_class", [Pomcp, Pomcpow])
def test_searches_over_histories_approach_the_exact_value_of_tiger(planner_class, rng):
    plan = planner_class(depth=3, exploration=110).plan(
        TIGER, UNIFORM_BELIEF, rng, Budget(iterations=100_000)
    )
    assert plan.action == LISTEN
    assert plan.values[LISTEN] == pytest.approx(compute_tiger_value(0.5, 3), abs=1)


@pytest.mark.parametrize("planner_class", [Pomcp, Pomcpow, PftDpw, Qmdp])
def test_door_is_opened_only_with_enough_confidence(planner_class, rng):
    planner, budget = planner_class(depth=2, exploration=110), Budget(iterations=5000)
    assert planner.plan(TIGER, UNIFORM_BELIEF, rng, budget).action == LISTEN
    plan = planner_class(depth=1).plan(TIGER, [[0]], rng, budget)
    assert (plan.action, plan.values.tolist()) == (OPEN_RIGHT, [-100, 10, -1])


def test_qmdp_assumes_full_observability_after_one_step(rng):
    plan = Qmdp(depth=2, exploration=110).plan(
        TIGER, UNIFORM_BELIEF, rng, Budget(iterations=50_000)
    )
    assert plan.values[LISTEN] == pytest.approx(-1 + 0.95 * 10, abs=0.5)


def compute_mean_return(policy, episode_count):
    problem = light_dark.light_dark()
    policy = partial(policy, problem)
    return np.mean([light_dark.run_episode(problem, policy, seed) for seed in range(episode_count)])


@pytest.mark.parametrize(
    ("planner", "iterations"),
    [(Pomcpow(exploration=90, k=5, alpha=1 / 15), 4000), (PftDpw(exploration=100), 500)],
)
def test_planners_that_weight_observations_solve_light_dark(planner, iterations):
    budget = Budget(iterations=iterations)
    assert compute_mean_return(lambda *args: planner.plan(*args, budget).action, 12) > 35


def test_qmdp_fails_light_dark():
    table = light_dark.solve_fully_observable()

    def select_action(problem, belief, rng):
        return table.qmdp(belief[:, 0].astype(int) + light_dark.MAX_POSITION)

    assert compute_mean_return(select_action, 20) < 20


def test_find_particle_inverts_the_cumulative_weights(rng):
    weights = rng.random(37) * (rng.random(37) > 0.2)
    search_tree = tree.allocate_tree(TIGER, 1, len(weights))
    search_tree = tree.Tree(*(a.view(np.recarray) if a.dtype.names else a for a in search_tree))
    tree.add_node(search_tree)
    for weight in weights:
        tree.add_particle(search_tree, 0, np.log(weight) - 2000 if weight else -np.inf)
    quantiles = rng.random(100)
    expected = np.searchsorted(weights.cumsum() / weights.sum(), quantiles)
    assert [
        tree.find_particle(search_tree, 0, quantile) for quantile in quantiles
    ] == expected.tolist()


def test_same_seed_gives_the_same_result():
    plans = [Pomcpow().plan(TIGER, UNIFORM_BELIEF, np.random.default_rng(s)) for s in (1, 1, 2)]
    assert plans[0].values.tolist() == plans[1].values.tolist() != plans[2].values.tolist()


def test_search_ends_at_the_first_limit_of_its_budget(rng):
    def count_iterations(**budget):
        return Pomcpow().plan(TIGER, UNIFORM_BELIEF, rng, Budget(**budget)).iterations

    assert count_iterations() == 1000
    assert count_iterations(iterations=77, seconds=10) == 77
    assert count_iterations(iterations=100_000, seconds=1e-9) == TIGER.actions
    assert count_iterations(seconds=0.01) >= TIGER.actions


def test_search_ends_when_the_tree_is_full(rng, monkeypatch):
    monkeypatch.setattr("gyoji.plan.planners.MAX_TREE_BYTES", 100_000)
    for planner in (Pomcpow(), PftDpw()):
        assert 0 < planner.plan(TIGER, UNIFORM_BELIEF, rng, Budget(seconds=10)).iterations < 2000
    with pytest.raises(TooLargeError, match="belief"):
        Pomcpow().plan(TIGER, np.zeros((10_000, 1)), rng)


def test_deep_search_is_not_limited_by_worst_case_memory(rng, monkeypatch):
    monkeypatch.setattr("gyoji.plan.planners.MAX_TREE_BYTES", 1_000_000)
    assert (
        Pomcpow(depth=1000, exploration=1e4).plan(light_dark.light_dark(), [0], rng).iterations
        == 1000
    )


def test_integer_reward_works_when_simulate_is_called_first(rng):
    problem = dataclasses.replace(
        WAREHOUSE, step=kernel(lambda s, order, r, c, n, o: (-order, True))
    )
    assert problem.simulate([0], 1, rng)[2] == -1
    assert Mcts().plan(problem, [0], rng).values.tolist() == [0, -1, -2, -3]


def test_root_visits_only_allowed_actions(rng):
    plan = Pomcp().plan(TIGER, UNIFORM_BELIEF, rng, allowed=[False, True, False])
    assert plan.visits.tolist() == [0, 1000, 0]


def test_exception_in_a_kernel_propagates(rng):
    with pytest.raises(ValueError, match="negative stock"):
        Mcts().plan(WAREHOUSE, [-1], rng)


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda rng: Pomcp().plan(TIGER, [[0, 1]], rng), "belief"),
        (lambda rng: Pomcp().plan(TIGER, [[np.nan]], rng), "belief"),
        (lambda rng: Mcts().plan(TIGER, UNIFORM_BELIEF, rng), "state"),
        (lambda rng: Pomcp().plan(TIGER, UNIFORM_BELIEF, rng, allowed=[0, 0, 0]), "allowed"),
        (lambda rng: SparseSampling(depth=30).plan(TIGER, [0], rng), "depth and width"),
        (lambda rng: TIGER.simulate([0], 3, rng), "action"),
        (lambda _: Pomcp(depth=0), "depth"),
        (lambda _: dataclasses.replace(TIGER, step=print), "step"),
        (lambda _: dataclasses.replace(TIGER, forbid=sell_stock).compiled, "forbid"),
        (
            lambda rng: Mcts().plan(
                dataclasses.replace(WAREHOUSE, step=return_nan_reward), [0], rng
            ),
            "step",
        ),
        (lambda _: dataclasses.replace(TIGER, discount=0), "discount"),
    ],
)
def test_invalid_input_error_names_the_argument(call, field, rng):
    with pytest.raises(InvalidInputError, match=f"^{field}:"):
        call(rng)


def test_kernel_is_cached_until_a_helper_in_its_directory_changes(tmp_path):
    (tmp_path / "main.py").write_text(
        "from gyoji.plan import kernel\nfrom library import get_value\n"
        "@kernel\ndef run_kernel(): return get_value()\n"
        "print(run_kernel(), len(run_kernel.stats.cache_hits))"
    )

    def run_script(value):
        source = f"from gyoji.plan import helper\n@helper\ndef get_value(): return {value}"
        (tmp_path / "library.py").write_text(source)
        return subprocess.check_output(
            [sys.executable, "-B", tmp_path / "main.py"], text=True
        ).split()

    assert [run_script(value) for value in (1, 1, 2)] == [["1", "0"], ["1", "1"], ["2", "0"]]


def test_kernel_runs_without_a_writable_cache_directory(monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError

    monkeypatch.setattr("os.makedirs", raise_permission_error)
    double = kernel(lambda number: 2 * number)
    assert (double(4), double.stats.cache_path) == (8, None)
