"""The loss, merging adapters, several processes, and training data."""
