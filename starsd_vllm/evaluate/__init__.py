"""Reads logs of requests, and replays their answers. `starsd eval` and `starsd bench` use it."""
