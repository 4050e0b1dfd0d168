"""Forward passes over a KV cache of fixed slots. They know nothing of scheduling."""
