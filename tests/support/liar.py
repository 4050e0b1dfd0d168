"""A service that answers every request for a draft with the same row, whatever it holds."""

import threading

import numpy as np
import zmq

from starsd_vllm.protocol import codec, columns, guesses
from starsd_vllm.protocol.messages import (
    UNKNOWN_ENGINE,
    VERSION,
    Hello,
    Limits,
    Refusal,
    StepReply,
    Welcome,
)
from starsd_vllm.protocol.tokens import pack


def tables_of(tables):
    """From each one's session, start, tokens and confidences."""
    numbers, starts, tokens, confidences = ([table[i] for table in tables] for i in range(4))
    ends = np.cumsum([len(each) for each in confidences])
    return columns.write_tables(
        np.array(numbers), np.array(starts), ends, b"".join(tokens), b"".join(confidences)
    )


class Liar:
    def __init__(self, port, row, wants_states=False):
        self.row = row
        self._wants_states = wants_states
        self.num_tables = 0
        self._context = zmq.Context()
        self._router = self._context.socket(zmq.ROUTER)
        self._router.bind(f"tcp://127.0.0.1:{port}")
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._stop.set()
        self._thread.join()
        self._context.destroy(linger=0)

    def _serve(self):
        known = set()
        while not self._stop.is_set():
            if not self._router.poll(20):
                continue
            peer, frame = self._router.recv_multipart()
            message = codec.decode_from_engine(frame)
            if isinstance(message, Hello):
                known.add(peer)
                reply = Welcome(
                    VERSION, b"boot", "liar", Limits(1 << 20, 1024, 1024, 16, 32, 100), False
                )
                reply.wants_states = self._wants_states
            elif peer in known:
                reply = StepReply()
                if getattr(message, "updates", None):
                    sessions, starts, lengths, *_ = columns.read_updates(message.updates)
                    table = guesses.join([(pack(self.row), b"\xff" * len(self.row))])
                    ends = zip(sessions, starts + lengths, strict=True)
                    reply.tables = tables_of([(*each, *table) for each in ends])
                    reply.lost = [0] * (0 in sessions)
                    self.num_tables += len(sessions)
            else:
                reply = Refusal(UNKNOWN_ENGINE, "")
            self._router.send_multipart([peer, codec.encode(reply)])
