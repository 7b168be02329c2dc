"""Replacing files so that an interruption leaves the old ones or the new ones. Nothing here knows of the model."""
