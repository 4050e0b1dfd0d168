"""The drafter: one index and one mixer, in a form for the host and a form for a GPU."""
