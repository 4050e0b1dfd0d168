"""A scope's text: its log, the service's scopes and orders, and what is saved of them."""
