"""The interfaces that scenarios, policies and adapters share."""
