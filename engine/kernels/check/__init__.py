"""Compares a backend's kernels with the reference, on small batches of a model's own shapes."""
