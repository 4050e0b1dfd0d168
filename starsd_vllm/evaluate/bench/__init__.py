"""`starsd bench`: real clients that replay recorded tokens against a running service."""
