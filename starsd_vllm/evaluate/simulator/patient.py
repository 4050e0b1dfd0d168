"""A client that waits for every draft, from a service whose passes take no time."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

from starsd_vllm.client.connection import Network
from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.cost import Cost
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.simulator.device import Device, RecordedModel, RecordedSource, Replica
from starsd_vllm.evaluate.simulator.network import OneWire, SimulatedService, Wire
from starsd_vllm.service.core import Core
from starsd_vllm.service.options import ServiceOptions

# Each step waits for whole drafts, and a prompt that has been read is not read again.
_PATIENT = {"timeout_ms": 3_600_000, "min_confidence": 0, "share_prefixes": True}
# The service only sizes its passes by this.
_NOMINAL_COST = Cost(fixed_s=1e-3, token_s=1e-6)


class _InstantService(SimulatedService):
    """It does all of its work as soon as a message has been sent to it."""

    def __init__(self, model: RecordedModel) -> None:
        super().__init__()
        options = ServiceOptions(model="recorded", lookahead=False, session_timeout_s=86400)
        # The device's clock jumps a second whenever it is read, so each pass is done at once.
        device = Device(model, Replica(_NOMINAL_COST, model.window), itertools.count().__next__)
        source = RecordedSource(device, options)
        self.core = Core({"recorded": source}, options, time.time() - time.monotonic())

    def monotonic(self) -> float:
        return time.monotonic()

    def expect(self, at: float) -> None:
        self.turn()
        while self.core.launched_at is not None:
            self.turn()
        if self.core.device.num_failures:
            raise StarSDError("a pass of the draft model has failed, as logged above.")


class PatientClient(DraftClient):
    """It stands for a whole fleet, whose engines would all get the same from a shared service."""

    _sample_size = 0
    _lease_s = math.inf  # Nothing can forget behind its back.

    def __init__(self, model: RecordedModel, **options: Any) -> None:
        self._service = _InstantService(model)
        super().__init__("", model.vocabulary, **_PATIENT, **options)
        self.wait_ready()

    def _open_network(self, endpoint: str | Sequence[str] | None) -> Network:
        return OneWire(Wire(self._service), wait=lambda transports, timeout_s: None)
