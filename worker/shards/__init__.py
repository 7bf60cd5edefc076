"""Tensor parallelism: a worker whose first process leads the others through every step."""
