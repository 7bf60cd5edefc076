"""Runs steps on a GPU. The host only queues work, and reads each step's results once."""
