"""The vLLM adapters. No other package imports vLLM."""
