"""Opens URLs on an operator's own servers, such as a service's /status."""

from __future__ import annotations

import contextlib
import ipaddress
import urllib.request
from typing import Any
from urllib.parse import urlsplit


def open_url(url: str, timeout_s: float) -> Any:
    """Open a URL, through the environment's proxy if one applies to it.

    A URL on this machine is always opened directly, since a proxy could not reach our loopback
    interface. If a request through a proxy fails, the error names the proxy's variable.
    """
    parts = urlsplit(url)
    host = parts.hostname or ""
    is_local = host == "localhost"
    with contextlib.suppress(ValueError):  # The host is a name, and not an address.
        address = ipaddress.ip_address(host)
        is_local = address.is_loopback or address.is_unspecified
    proxies = {} if is_local or urllib.request.proxy_bypass(host) else urllib.request.getproxies()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
    try:
        return opener.open(url, timeout=timeout_s)
    except OSError as error:
        if parts.scheme in proxies:
            raise OSError(f"through {parts.scheme}_proxy, which no_proxy avoids: {error}") from None
        raise
