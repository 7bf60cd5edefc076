"""`make benchmark`: our speed, beside a peer's and the hardware's limits."""
