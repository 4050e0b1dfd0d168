"""How many engines a service carries: the paper's model, and our batched one."""
