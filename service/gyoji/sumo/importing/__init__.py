"""Converting a user's SUMO files into a scenario directory that is safe to run.

An import has three steps, each of which runs in a worker: `staging.stage_scenario` writes the
sanitized files, `dry_run.execute_dry_run` tests them in SUMO, and `dry_run.finalize_import` writes
the manifest and returns the report.
"""
