"""The step that never blocks. An engine's device and its courier share a mailbox. No vLLM here.

On a GPU, vLLM's host thread prepares the next step while this one runs. Copying a step's tokens to
the host would end that overlap. So three parties work through one piece of shared memory:

    The worker's host thread describes new requests, announces each step, and launches kernels.
    The device posts each step's tokens, looks for a guess that foresaw them, and picks the drafts.
    The courier, a process of its own, sends those tokens to the service, and posts its guesses.

The device never needs the courier. With no guess it drafts from its own index, and any wait ends at
a deadline that it keeps itself. So a courier that is slow or dead costs only drafts.

`layout.py` says what the words are, and why they need no lock. `box.py` reads and writes them on
the host, and `exchange_kernels.py` on the device. `courier.py` is the courier's loop, and
`supervisor.py` starts and replaces it. `feed.py` carries a scope's answers to the device's index.
"""
