"""Sample means with 95% confidence intervals."""

from collections.abc import Sequence

import numpy as np

from gyoji.core.arrays import Metrics
from gyoji.core.card import Estimate


def estimate_mean(values: Sequence[float]) -> Estimate:
    """Return the mean of the independent samples `values`, with a 95% confidence interval.

    The interval uses Student's t distribution, and is omitted for fewer than two samples.
    """
    mean, count = float(np.mean(values)), len(values)
    if count < 2:
        return Estimate(mean=mean)
    from scipy.special import stdtrit  # Importing it would be a quarter of the server's start-up.

    margin = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(count))
    return Estimate(mean=mean, low=mean - margin, high=mean + margin)


def summarize_metrics(episodes: Sequence[Metrics]) -> dict[str, Estimate]:
    """Return each metric's estimated mean, over those of `episodes` that have the metric."""
    names = dict.fromkeys(name for episode in episodes for name in episode)
    return {name: estimate_mean([e[name] for e in episodes if name in e]) for name in names}
