"""Benchmarks and the soak. They are run by hand, with `make bench` and `make soak`."""
