"""Comparing policies on the same seeds: rollouts, measures of effectiveness and reports."""
