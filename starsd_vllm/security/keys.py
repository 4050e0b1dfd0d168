"""Key files for ZeroMQ's CURVE, with which engines and the service encrypt and authenticate.

`starsd keygen` writes a folder with the service's key pair in `service.secret`, and each tenant's
in `NAME.key`. A tenant's file also has the service's public key, so it is all that an engine needs.
The service reads the same folder as its list of tenants. All of these files are JSON.
"""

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
# Stands in for a tenant's name when a peer has the service's own key. No real name has a space.
OPERATOR = "all tenants"


class EngineKey(NamedTuple):
    """The keys with which a client connects, in Z85. The fields are named as in a key file."""

    public_key: str
    secret_key: str
    service_public_key: str


def create_tenant(folder: Path, tenant: str) -> Path:
    """Write a tenant's key file and return its path. A new folder gets the service's key too."""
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
    """Read `service.secret` for use as a client's key, which marks that client as the operator."""
    public_key, secret_key = _read(path, "public_key", "secret_key")
    return EngineKey(public_key, secret_key, service_public_key=public_key)


def read_engine_key(path: Path) -> EngineKey:
    """Read a tenant's key file."""
    if path.name == SERVICE_FILE:
        raise StarSDError(f"{path} is the service's own key. This needs a tenant's, NAME.key.")
    return EngineKey(*_read(path, *EngineKey._fields))


def read_tenant(path: Path) -> tuple[str, str]:
    """Read a tenant's public key and name. The service's copy of the file needs no secret key."""
    public_key, tenant = _read(path, "public_key", "tenant")
    return public_key, tenant


def _write_pair(path: Path, **fields: str) -> None:
    """Write a new key pair and these fields to a private file, which must not exist yet."""
    public, secret = (key.decode() for key in zmq.curve_keypair())
    data = {"version": FORMAT_VERSION, **fields, "public_key": public, "secret_key": secret}
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(json.dumps(data, indent=2) + "\n")


def _read(path: Path, *names: str) -> list[str]:
    """Read and check these fields of a key file, or raise StarSDError with the fix."""
    fix = "`starsd keygen DIR --tenant NAME` writes DIR/NAME.key for engines, and DIR for --keys"
    try:
        # Given bytes, `json.loads` also accepts a byte order mark, and UTF-16.
        data = json.loads(path.expanduser().read_bytes())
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
    """The tenants that the service admits. `refresh` follows changes to their folder of keys."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder).expanduser()
        service_key = read_operator_key(self._folder / SERVICE_FILE)
        self._public_key = service_key.public_key
        self.secret_key = service_key.secret_key
        if (self._folder / SERVICE_FILE).stat().st_mode & 0o007:
            logger.warning("Any user can read %s. Run chmod 600 on it.", SERVICE_FILE)
        self.by_key: dict[str, str] = {}  # each tenant's name, by a public key
        # A digest of the service's key, which is safe to save.
        self.identity = hashlib.blake2b(self.secret_key.encode(), digest_size=8).digest()
        # All tenants that have a key. None while the folder is missing or has a file that cannot be
        # read, so that such a fault does not pass for a revocation and erase a tenant's text.
        self.names: set[str] | None = None
        self._listing: list[tuple[str, int]] | None = None

    def holder_of(self, public_key: str) -> str | None:
        """The tenant that has this key, or `OPERATOR`, or None if the key is not admitted."""
        return OPERATOR if public_key == self._public_key else self.by_key.get(public_key)

    def refresh(self) -> set[str]:
        """Read the folder again if it has changed. Return the tenants that have lost a key."""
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
        """Each tenant's file with a hash that changes when it does. None if the folder is gone."""
        listing = []
        for path in sorted(self._folder.glob(f"*{TENANT_SUFFIX}")):
            try:
                stat = os.stat(path)
            except OSError:  # The file has just been removed.
                continue
            listing.append((str(path), hash((stat.st_ino, stat.st_ctime_ns, stat.st_size))))
        return listing if listing or os.path.exists(self._folder / SERVICE_FILE) else None
