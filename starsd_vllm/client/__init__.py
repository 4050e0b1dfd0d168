"""The engine's end of the protocol. This package imports neither torch nor vLLM.

A `DraftClient` or a courier drives a `Stepper`, which runs each step (`stepper.py`). The stepper
has a `Pool` of the service's replicas. Each `Replica` tracks the sessions that are open there, and
talks through a `Link`, which does the handshake over a ZeroMQ `Connection`.

For whether a step waits for drafts, read `pacing.py`. For how a scope's answers are shared, read
`log_sync.py`, and for how they are forgotten, `retention.py`.
"""
