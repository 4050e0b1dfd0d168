"""The draft service: it keeps engines' sessions, and shares a device fairly among their drafts.

A *source* (`sources/interface.py`) makes the guesses, so this package needs no torch or numba.

`server.py` puts a service together, and `loop.py` moves messages between the socket (`router.py`)
and `core.py`. The core has all of the logic and none of the I/O, and is the file to read first.
"""
