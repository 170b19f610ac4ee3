"""Loading, inspection and execution of stored policies, and the common baselines."""
