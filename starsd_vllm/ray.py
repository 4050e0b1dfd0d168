"""Runs replicas of the draft service as Ray actors, which Ray restarts if they die.

    with start_replicas("Qwen/Qwen3-0.6B", 2, num_gpus=1) as replicas:
        ...  # Give `replicas.endpoints` to the engines.

This module needs the package's extra `[ray]`.
"""

from __future__ import annotations

import dataclasses
import logging
import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

from starsd_vllm.client.endpoint import Endpoint
from starsd_vllm.errors import StarSDError, without_text
from starsd_vllm.logs import log_to_stderr
from starsd_vllm.models.options import OWN_GPU_SHARE
from starsd_vllm.options import from_mapping
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.loading import load_source

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise StarSDError('this needs Ray: pip install "starsd-vllm[ray]"') from None

__all__ = ["Replicas", "start_replicas"]

logger = logging.getLogger(__name__)


class Replicas:
    """The running replicas, with one entry for each in `endpoints`, `http_urls` and `actors`.

    They run until `stop` is called, or until the Ray job ends. Leaving a `with` block stops them.
    """

    def __init__(self, group: Any) -> None:
        self.endpoints: list[str] = []
        self.http_urls: list[str] = []
        self.actors: list[Any] = []
        self._group = group

    def stop(self) -> None:
        for actor in self.actors:
            ray.kill(actor)
        ray.util.remove_placement_group(self._group)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()


def start_replicas(
    model: str | Sequence[str] | None,
    num_replicas: int,
    *,
    num_cpus: float = 1,
    num_gpus: float = 0,
    timeout_s: float = 600,
    **options: Any,
) -> Replicas:
    """Start the replicas, and return once all of them have warmed up.

    `model` is the draft model, or a list of several. It is None with `memory_only=True`.
    `num_cpus` and `num_gpus` are for each replica. `options` are those of `starsd serve`, except
    for its addresses. Each replica makes its own folder in `state_dir`.

    A replica that dies is restarted on the same node and ports, so the endpoints stay valid.
    """
    given = from_mapping(ServiceOptions, {"model": model, **options})
    addresses = given.keys() & {"host", "port", "http_port", "ipc_path"}
    if addresses:
        raise StarSDError(f"each replica finds its own {min(addresses)}. Leave it out.")
    if not (isinstance(num_replicas, int) and num_replicas > 0):
        raise StarSDError(f"num_replicas must be a whole number, 1 or more, not {num_replicas!r}.")
    given.setdefault("threads", max(1, int(num_cpus)))
    if num_gpus:  # Ray reserves this fraction of a GPU for the replica.
        given.setdefault("gpu_memory_utilization", OWN_GPU_SHARE * min(num_gpus, 1))
    common = ServiceOptions(**given)
    common.check()
    # Without keys or `insecure`, replicas listen only on the loopback interface.
    exposed = bool(common.keys or common.insecure)
    resources = {"num_cpus": num_cpus, "num_gpus": num_gpus}
    bundles = [{"CPU": num_cpus, "GPU": num_gpus}] * num_replicas
    group = ray.util.placement_group(bundles, "SPREAD")
    replicas = Replicas(group)
    deadline = time.monotonic() + timeout_s

    def wait_for(reference: Any) -> Any:
        try:
            return ray.get(reference, timeout=max(deadline - time.monotonic(), 0.1))
        except ray.exceptions.GetTimeoutError:
            raise StarSDError(
                f"{num_replicas} replicas with {num_cpus} CPUs and {num_gpus} GPUs each were not "
                f"ready in {timeout_s} s. Check `ray status`, or raise timeout_s."
            ) from None

    try:
        if not exposed and sum(node["Alive"] for node in ray.nodes()) > 1:
            raise StarSDError("on several nodes, pass keys=DIR (see `starsd keygen`), or insecure.")
        taken_ports: set[int] = set()
        for index in range(num_replicas):
            # The address is chosen on the replica's node, before the actor is made. So it is among
            # the actor's arguments, and a restarted actor gets the same one.
            strategy = PlacementGroupSchedulingStrategy(group, index)
            placement = {**resources, "scheduling_strategy": strategy}
            find_address = ray.remote(_free_address).options(**placement)
            address = wait_for(find_address.remote(exposed, taken_ports))
            taken_ports |= {address["port"], address["http_port"]}

            actor_class = ray.remote(_Replica).options(max_restarts=-1, **placement)
            folder = common.state_dir and os.path.join(common.state_dir, f"replica-{index}")
            own_options = dataclasses.replace(common, state_dir=folder, **address)
            replicas.actors.append(actor_class.remote(own_options))
            replicas.endpoints.append(str(Endpoint(address["host"], address["port"])))
            http = str(Endpoint(address["host"], address["http_port"]))
            replicas.http_urls.append(http.replace("tcp", "http", 1))
        for actor in replicas.actors:
            problem = wait_for(actor.first_start.remote())
            if problem:
                raise StarSDError(problem)
    except BaseException:
        replicas.stop()
        raise
    return replicas


def _free_address(exposed: bool, taken: set[int]) -> Mapping[str, Any]:
    """Return this node's host and two free ports, avoiding those `taken` by other replicas."""
    host = ray.util.get_node_ip_address() if exposed else "127.0.0.1"
    ports: set[int] = set()
    while len(ports) < 2:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
            ports |= {probe.getsockname()[1]} - taken
    return {"host": host, "port": ports.pop(), "http_port": ports.pop()}


class _Replica:
    """The actor. Any failure ends its process, because that makes Ray start another."""

    # After a failed start, the process lasts this long. That lets `first_start` return the reason,
    # and spaces out Ray's restarts.
    RETRY_S = 5.0

    def __init__(self, options: ServiceOptions) -> None:
        log_to_stderr()
        self._problem: Future[str] = Future()
        threading.Thread(target=self._serve, args=(options,), daemon=True).start()

    def first_start(self) -> str:
        """Wait for the service to start. Return why the start failed, or "" if it succeeded."""
        return self._problem.result()

    def _serve(self, options: ServiceOptions) -> None:
        from starsd_vllm.service import server

        try:
            with server.started(options, load_source) as loop:
                self._problem.set_result("")
                threading.Thread(target=self._watch, args=(loop,), daemon=True).start()
                loop.run()
        except Exception as error:
            problem = str(error) if isinstance(error, StarSDError) else without_text(error)
            logger.error("The replica has failed: %s", problem)
            if not self._problem.done():
                self._problem.set_result(problem)
                time.sleep(self.RETRY_S)
        os._exit(1)

    def _watch(self, loop: Any) -> None:
        """End the process once the service's loop is no longer ready."""
        while (state := loop.state()) == "ready":
            time.sleep(1)
        logger.error("The replica is %s.", state)
        os._exit(1)
