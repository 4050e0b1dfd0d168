"""Simulates a fleet with the real service, couriers and mailboxes, on a simulated clock.

The simulation shows how many of a shared draft model's drafts arrive in time. It needs no GPU, and
its times do not depend on the machine that runs it. These files stand in for what is not real:

    timeline.py  the clock, and the processes that take turns on it
    traffic.py   the clients, whose requests come from a log
    fleet.py     the targets, which replay recorded answers. `simulate` is the entry point.
    engine.py    each engine's GPU, which drafts and writes to the mailbox
    network.py   the sockets, as queues in memory
    hosts.py     the CPU time of the service's loop and of the couriers
    device.py    the service's GPU, which gives recorded candidates after a predicted time

`recorder.py` records those candidates beforehand, by running the real draft model.
"""
