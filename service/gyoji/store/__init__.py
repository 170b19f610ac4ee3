"""The data directory, and the catalog that resolves scenario and policy names."""
