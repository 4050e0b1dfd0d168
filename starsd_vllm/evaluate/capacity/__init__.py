"""`starsd plan`: the verdict for fleets of several sizes, from a few figures in place of a log."""
