"""CURVE key files. A folder of them is the service's identity and its list of tenants."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

import zmq

from starsd_vllm.errors import StarSDError

logger = logging.getLogger(__name__)


FORMAT_VERSION = 1
SERVICE_FILE = "service.secret"
TENANT_SUFFIX = ".key"

_TENANT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_Z85_KEY = re.compile(r"[0-9A-Za-z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")
# Whoever has the service's own key. No tenant's name has a space.
OPERATOR = "all tenants"


class EngineKey(NamedTuple):
    public_key: str
    secret_key: str
    service_public_key: str


def create_tenant(folder: Path, tenant: str) -> Path:
    """Write the tenant's key, and the service's if the folder has none."""
    if not _TENANT_NAME.fullmatch(tenant):
        raise StarSDError(f"a tenant's name has up to 63 letters, digits and _.- not {tenant!r}.")
    path = folder / f"{tenant}{TENANT_SUFFIX}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (folder / SERVICE_FILE).exists():
            if any(folder.glob(f"*{TENANT_SUFFIX}")):
                raise StarSDError(f"{folder} has tenants but no {SERVICE_FILE}. Put that back.")
            _write_pair(folder / SERVICE_FILE)
        [service_public_key] = _read(folder / SERVICE_FILE, "public_key")
        _write_pair(path, tenant=tenant, service_public_key=service_public_key)
    except OSError as error:
        if os.path.lexists(path):
            raise StarSDError(f"{path} exists. To replace that key, delete it first.") from None
        raise StarSDError(f"cannot write {error.filename}: {error.strerror}.") from None
    return path


def read_operator_key(path: Path) -> EngineKey:
    """With its own key at the other end, the service knows that its operator is speaking."""
    return EngineKey(*_read(path, "public_key", "secret_key", "public_key"))


def read_engine_key(path: Path) -> EngineKey:
    if path.name == SERVICE_FILE:
        raise StarSDError(f"{path} is the service's own key. This needs a tenant's, NAME.key.")
    return EngineKey(*_read(path, *EngineKey._fields))


def read_tenant(path: Path) -> tuple[str, str]:
    """The public key and the name. The service does not need a tenant's secret."""
    public_key, tenant = _read(path, "public_key", "tenant")
    return public_key, tenant


def _write_pair(path: Path, **fields: str) -> None:
    public, secret = (key.decode() for key in zmq.curve_keypair())
    data = {"version": FORMAT_VERSION, **fields, "public_key": public, "secret_key": secret}
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(json.dumps(data, indent=2) + "\n")


def _read(path: Path, *names: str) -> list[str]:
    fix = "`starsd keygen DIR --tenant NAME` writes DIR/NAME.key for engines, and DIR for --keys"
    try:
        data = json.loads(path.expanduser().read_bytes())  # which takes a BOM, and UTF-16
    except OSError as error:
        raise StarSDError(f"cannot read the key file {path}: {error.strerror}. {fix}.") from None
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict) or "version" not in data:
        raise StarSDError(f"{path} is not a key file. {fix}.")
    if str(data["version"]) != str(FORMAT_VERSION):
        raise StarSDError(f"{path} is from a newer release. This one reads version 1.")
    for name in names:
        pattern = _TENANT_NAME if name == "tenant" else _Z85_KEY
        if not (isinstance(data.get(name), str) and pattern.fullmatch(data[name].strip())):
            raise StarSDError(f"{path} has no valid {name}. {fix}.")
    return [data[name].strip() for name in names]


class Tenants:
    """The allow-list: a folder of key files, which is read again while the service runs."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder).expanduser()
        self._public_key, self.secret_key, _ = read_operator_key(self._folder / SERVICE_FILE)
        if (self._folder / SERVICE_FILE).stat().st_mode & 0o007:
            logger.warning("Any user can read %s. Run chmod 600 on it.", SERVICE_FILE)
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
        self._listing = listing
        before = self.by_key
        self.by_key = {}
        is_whole = listing is not None
        for path, _ in listing or ():
            try:
                public_key, tenant = read_tenant(Path(path))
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
        for path in sorted(self._folder.glob(f"*{TENANT_SUFFIX}")):
            try:
                stat = os.stat(path)
            except OSError:  # removed meanwhile
                continue
            listing.append((str(path), hash((stat.st_ino, stat.st_ctime_ns, stat.st_size))))
        return listing if listing or os.path.exists(self._folder / SERVICE_FILE) else None
