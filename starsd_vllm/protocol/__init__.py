"""What engines and the service say to each other. `messages.py` is the specification.

An engine holds a ZeroMQ DEALER connection to each replica's ROUTER. A message is a MessagePack map
in one frame, and only hidden states add further frames.

Neither end ever blocks on a send, so a message may be dropped. Each table of guesses replaces the
session's last one, so a lost table needs no repair. ZeroMQ's heartbeats are not used, because
libzmq can abort the process when a queue is full (its issue 3937).
"""
