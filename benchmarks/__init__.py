"""Measurements against the peers. Run each module from the repository root: `python -m benchmarks.suite`."""
