"""The draft service. It imports no torch: the model is behind `drafters.interface`."""
