import time


def eventually(condition, timeout_s=30):
    """Poll until `condition()` is true, and return whether it became so."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def has_no_sessions(service):
    gauges = ("starsd:num_sessions", "starsd:kv_cache_usage_perc")
    return eventually(lambda: not any(map(service.metric, gauges)))


def settled_memory(service, quiet_s=0.6):
    """The tokens in its memory, once no more are coming."""
    last = None
    while (count := service.metric("starsd:memory_tokens")) != last:
        last = count
        time.sleep(quiet_s)
    return count
