"""The SUMO integration: starting and querying simulations, and reading and writing SUMO files."""
