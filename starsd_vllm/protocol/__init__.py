"""What engines and the service say to each other. `messages` declares it all.

An engine holds a ZeroMQ DEALER connection to each replica's ROUTER. A message is a MessagePack map
in one frame, and only hidden states add frames. Nothing blocks on send. A table of guesses replaces
the one before it, so a lost one needs no repair. ZeroMQ's heartbeats are not used, because libzmq
can abort the process when a queue is full (its issue 3937).
"""
