"""Moves pages between processes with NIXL, under leases."""
