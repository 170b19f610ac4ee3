"""Inventory control: how many units a warehouse orders each month under random demand."""

from collections.abc import Sequence

import numpy as np

from gyoji.plan import Tabular


def warehouse(
    capacity: int = 3,
    demand: Sequence[float] = (0.25, 0.5, 0.25),
    *,
    price: float = 8,
    order_cost: float = 4,
    unit_cost: float = 2,
    holding_cost: float = 1,
) -> Tabular:
    """Return the inventory problem. The state is the stock, and the action is the order size.

    An order is delivered immediately. Unmet demand is lost.

    Args:
        capacity: The maximum stock, in units.
        demand: The probabilities of a monthly demand of 0, 1, 2, … units.
        price: The revenue per unit sold.
        order_cost: The fixed cost of a non-empty order.
        unit_cost: The cost per unit ordered.
        holding_cost: The monthly cost per unit in stock after delivery.
    """
    levels = capacity + 1
    transitions, rewards = np.zeros((levels, levels, levels)), np.full((levels, levels), -np.inf)
    for stock in range(levels):
        for order in range(levels - stock):
            available = stock + order
            sold = np.minimum(np.arange(len(demand)), available)
            np.add.at(transitions[stock, order], available - sold, demand)
            costs = order_cost * (order > 0) + unit_cost * order + holding_cost * available
            rewards[stock, order] = price * np.dot(demand, sold) - costs
    return Tabular(transitions, rewards)
