"""The engine's end of the protocol. It imports neither torch nor vLLM."""
