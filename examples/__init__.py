"""Synthetic episodes and random-weight checkpoints, for the demos, tests and benchmarks."""
