"""Templates, tokens and stop strings. Workers see only token ids."""
