"""The processes in which simulations run."""
