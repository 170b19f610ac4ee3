"""Signal control scenarios: generated, real and uploaded networks, with their baselines."""
