"""The durable queue of training and evaluation jobs."""
