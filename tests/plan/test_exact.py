import itertools

import numpy as np
import pytest

from gyoji.core.errors import InvalidInputError
from gyoji.plan import Solution, Tabular, backward_induction, value_iteration
from gyoji.plan.examples.inventory import warehouse


def build_random_problem(seed, discount):
    rng = np.random.default_rng(seed)
    return Tabular(rng.dirichlet(np.ones(3), (3, 2)), rng.normal(size=(3, 2)), discount)


def enumerate_policies(problem):
    """Yield the transitions and rewards of each deterministic policy of `problem`."""
    states, actions = problem.rewards.shape
    for policy in itertools.product(range(actions), repeat=states):
        yield problem.transitions[range(states), policy], problem.rewards[range(states), policy]


@pytest.mark.parametrize("seed", range(4))
def test_backward_induction_matches_exhaustive_search(seed):
    problem, final_values = build_random_problem(seed, 0.9), np.array([1.0, -2.0, 0.5])

    def compute_value(plan):
        occupancy, total = np.eye(3), np.zeros(3)
        for transitions, rewards in plan:
            total, occupancy = total + occupancy @ rewards, 0.9 * occupancy @ transitions
        return total + occupancy @ final_values

    plans = itertools.product(enumerate_policies(problem), repeat=3)
    best = np.max([compute_value(plan) for plan in plans], 0)
    assert backward_induction(problem, 3, final_values).values[0] == pytest.approx(best)


@pytest.mark.parametrize("seed", range(4))
def test_value_iteration_matches_exhaustive_search(seed):
    problem = build_random_problem(seed, 0.95)
    values = [np.linalg.solve(np.eye(3) - 0.95 * p, r) for p, r in enumerate_policies(problem)]
    solution = value_iteration(problem)
    assert solution.values == pytest.approx(np.max(values, axis=0), abs=1e-6)
    policy_index = np.ravel_multi_index(solution.policy, (2, 2, 2))
    assert values[policy_index] == pytest.approx(solution.values, abs=1e-6)


@pytest.mark.parametrize("belief", [[1, 1], 1, np.ones((3, 1))])
def test_qmdp_accepts_a_list_a_scalar_or_particle_rows(belief):
    assert Solution(np.eye(2)).qmdp(belief) == 1


def test_warehouse_orders_only_when_empty_and_not_in_the_last_month():
    solution = backward_induction(warehouse(), 12)
    assert solution.policy[0].tolist() == [3, 0, 0, 0]
    assert solution.policy[-1].tolist() == [0, 0, 0, 0]
    # The last month in closed form: 8 for each unit expected to sell, less 1 for each unit held.
    assert solution.values[-1].tolist() == [0, 8 * 0.75 - 1, 8 - 2, 8 - 3]


def test_warehouse_value_matches_simulated_profit():
    rng, solution = np.random.default_rng(0), backward_induction(warehouse(), 12)
    stock, profit = np.zeros(20_000, int), np.zeros(20_000)
    for orders in solution.policy:
        order = orders[stock]
        sold = np.minimum(stock + order, rng.binomial(2, 0.5, len(stock)))
        profit += 8 * sold - 4 * (order > 0) - 2 * order - (stock + order)
        stock += order - sold
    assert profit.mean() == pytest.approx(solution.values[0, 0], abs=0.3)


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda: Tabular(np.ones((2, 1, 2)), np.zeros((2, 1))), "transitions"),
        (lambda: Tabular(np.ones((1, 1, 1)), np.zeros((1, 2))), "transitions"),
        (lambda: Tabular(np.ones((1, 1, 1)), np.full((1, 1), np.nan)), "rewards"),
        (lambda: Tabular(np.ones((1, 1, 1)), np.zeros((1, 1)), 1.5), "discount"),
        (lambda: Tabular(np.ones((2, 1, 2)) / 2, [[1], [1, 2]]), "rewards"),
        (lambda: value_iteration(build_random_problem(0, 0.5), np.nan), "tolerance"),
        (lambda: value_iteration(build_random_problem(0, 0.5)).qmdp([-1]), "states"),
        (lambda: value_iteration(build_random_problem(0, 0.5)).qmdp([0.5]), "states"),
        (lambda: value_iteration(build_random_problem(0, 0.5)).qmdp([]), "states"),
        (lambda: backward_induction(warehouse(), 0), "steps"),
        (lambda: backward_induction(warehouse(), 2, np.zeros(3)), "final_values"),
    ],
)
def test_invalid_input_error_names_the_argument(call, field):
    with pytest.raises(InvalidInputError, match=f"^{field}:"):
        call()


def test_value_iteration_raises_without_convergence(monkeypatch):
    monkeypatch.setattr("gyoji.plan.exact.MAX_ITERATIONS", 50)
    with pytest.raises(InvalidInputError, match="no convergence"):
        value_iteration(warehouse())
