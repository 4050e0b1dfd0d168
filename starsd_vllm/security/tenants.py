"""The allow-list: a folder of key files, read again while the service runs."""

from __future__ import annotations

import hashlib
import logging
import os
from pathlib import Path

from starsd_vllm.errors import StarSDError
from starsd_vllm.security import keys

logger = logging.getLogger(__name__)

# Whoever has the service's own key. No tenant's name has a space.
OPERATOR = "all tenants"


class Tenants:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder).expanduser()
        self._public_key, self.secret_key, _ = keys.read_operator_key(
            self._folder / keys.SERVICE_FILE
        )
        if (self._folder / keys.SERVICE_FILE).stat().st_mode & 0o007:
            logger.warning("Any user can read %s. Run chmod 600 on it.", keys.SERVICE_FILE)
        self.by_key: dict[str, str] = {}
        self.identity = hashlib.blake2b(self.secret_key.encode(), digest_size=8).digest()
        # All that have a key. None while the folder is missing, or has a file that cannot be read.
        self.names: set[str] | None = None
        self._listing: list[tuple[str, int]] | None = None

    def holder_of(self, public_key: str) -> str | None:
        return OPERATOR if public_key == self._public_key else self.by_key.get(public_key)

    def refresh(self) -> set[str]:
        """Return the tenants that have lost a key since the last call."""
        listing = self._list()
        if listing == self._listing:
            return set()
        self._listing, before, self.by_key = listing, self.by_key, {}
        is_whole = listing is not None
        for path, _ in listing or ():
            try:
                public_key, tenant = keys.read_tenant(Path(path))
            except StarSDError as error:
                logger.warning("Ignoring a tenant: %s", error)
                is_whole = False
            else:
                self.by_key[public_key] = tenant
        self.names = set(self.by_key.values()) if is_whole else None
        logger.info("Tenants: %s.", ", ".join(sorted(set(self.by_key.values()))) or "none")
        return {tenant for key, tenant in before.items() if self.by_key.get(key) != tenant}

    def _list(self) -> list[tuple[str, int]] | None:
        listing = []
        for path in sorted(self._folder.glob(f"*{keys.TENANT_SUFFIX}")):
            try:
                stat = os.stat(path)
            except OSError:  # removed meanwhile
                continue
            listing.append((str(path), hash((stat.st_ino, stat.st_ctime_ns, stat.st_size))))
        return listing if listing or os.path.exists(self._folder / keys.SERVICE_FILE) else None
