"""The routes of the API, in one module for each resource or protocol."""
