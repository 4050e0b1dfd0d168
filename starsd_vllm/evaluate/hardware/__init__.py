"""What a model costs on a GPU, from its config.json. docs/costs.md gives the errors."""
