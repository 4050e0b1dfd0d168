"""A proxy on loopback that can delay, cut or silently swallow a link."""

from starsd_vllm.evaluate.bench.slow_link import SlowLink, hang_up


class Proxy(SlowLink):
    def __init__(self, endpoint):
        self.seen = bytearray()  # all that passed, in either direction
        self._deaf = set()
        super().__init__(endpoint, round_trip_s=0)

    def cut(self):
        for each in list(self.sockets):
            hang_up(each)

    def make_half_open(self):
        """The present connections stay open and carry nothing. New ones work."""
        self._deaf.update(self.sockets)

    def deliver(self, target, data):
        if target not in self._deaf:
            self.seen += data
            super().deliver(target, data)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()
