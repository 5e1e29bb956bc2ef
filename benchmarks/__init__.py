"""Benchmarks of sgdlab's fast paths against their baselines. `make bench` runs them."""
