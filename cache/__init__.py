"""The state that a sequence keeps between calls, between prompts, and in files."""
