"""gpulsq beside its peers. Run `python -m benchmarks --help`, or `pytest benchmarks`."""
