"""Weights that are not where they are used: the budgets, and the tiers on disk and on GPUs."""
