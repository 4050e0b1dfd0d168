"""A scope's text: its log, the service's scopes and generations, and what is saved of them."""
