"""Adapters that fit a draft model to what targets say. This knows nothing of sessions."""
