"""From logs as people have them, to conversations in the target's tokens."""
