"""Tells who is connecting: a tenant by its key, or a user of this machine by its socket."""
