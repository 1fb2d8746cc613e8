"""Drives a node from outside: the tour, the benchmarks, and the harness that tests share."""
