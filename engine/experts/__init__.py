"""Runs a model whose experts are spread over several ranks."""
