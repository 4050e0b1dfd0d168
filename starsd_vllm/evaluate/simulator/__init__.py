"""A fleet with the real service, couriers and mailboxes, on a simulated clock.

Only three things are not real. Targets replay recorded answers (`fleet`). The service's GPU gives a
draft model's recorded candidates, after the time that a `Cost` predicts (`device`). And messages
pass through queues in memory (`network`).
"""
