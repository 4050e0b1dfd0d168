"""Gives scopes their adapters, under `--learn`."""
