"""Puts a service together, and runs it until it is told to stop."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import ipaddress
import logging
import os
import signal
from collections.abc import Callable, Iterator, Sequence

from starsd_vllm.memory.store import Store
from starsd_vllm.models.options import OWN_GPU_SHARE
from starsd_vllm.service import clock
from starsd_vllm.service.core import Core
from starsd_vllm.service.http import StatusServer
from starsd_vllm.service.loop import Loop
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.service.router import Router, resolve_host
from starsd_vllm.service.saver import Adapters, Saver
from starsd_vllm.sources.interface import Source

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def started(options: ServiceOptions, load: Callable[[ServiceOptions], Source]) -> Iterator[Loop]:
    """Start a service, and yield its loop for the caller to run. `load` loads one draft model.

    The ports are bound first, so that a mistake there shows before the models have loaded.
    """
    host = resolve_host(options)
    # A service on loopback has its engines on this machine, and so perhaps on its GPU. Any other
    # is taken to have the GPU to itself.
    if options.gpu_memory_utilization is None and not ipaddress.ip_address(host).is_loopback:
        options = dataclasses.replace(options, gpu_memory_utilization=OWN_GPU_SHARE)
    with contextlib.ExitStack() as stack:
        router = stack.enter_context(contextlib.closing(Router(host, options)))
        http = stack.enter_context(contextlib.closing(StatusServer(host, options.http_port)))
        store = None
        if options.state_dir:
            store = stack.enter_context(contextlib.closing(Store(options.state_dir)))
        sources = {str(each.model): load(each) for each in options.for_each_model()}
        core = Core(sources, options, clock.unix_offset_s())
        if store:
            core.saver = _saver_for(core, store, options)
            core.forgetting.folder = store.identity
            stack.callback(core.saver.close)
        if router.tenants:
            core.pausing.secret = router.tenants.secret_key.encode()
        loop = Loop(core, router)
        gc.freeze()  # A full collection over torch's objects would stall a pass.
        http.attach(loop)
        logger.info(
            "Serving drafts on %s, and HTTP on port %d.", router.endpoint, options.http_port
        )
        yield loop
    logger.info("Stopped.")


def serve(options: ServiceOptions, load: Callable[[ServiceOptions], Source]) -> None:
    """Run a service until a signal stops it: SIGINT at once, and SIGTERM after draining."""
    loop: Loop | None = None

    def on_signal(number: int, frame: object) -> None:
        if loop is None:  # Nothing is worth finishing while the models load.
            os._exit(0)
        loop.stop(options.drain_timeout_s if number == signal.SIGTERM else 0)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    with started(options, load) as running:
        loop = running
        loop.run()


def _saver_for(core: Core, store: Store, options: ServiceOptions) -> Saver:
    """Restore the answers and adapters that the state folder has, and return their saver."""
    adapters: Sequence[Adapters] = ()
    if core.device.learnings:
        from starsd_vllm.learning.files import files_of  # It imports safetensors.

        adapters = files_of(store, core.device.learnings, options.memory_max_age)
    return Saver(core.memory, store, adapters, may_trim=options.trim_state)
