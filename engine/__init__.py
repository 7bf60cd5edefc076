"""Scheduling, the paged cache, models, kernels and sampling."""
