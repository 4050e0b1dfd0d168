"""Joins the Batch API's requests and responses, which come in separate files and in any order."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from starsd_vllm.evaluate.logs.exchange import UnusableError


class Batches:
    """Halves wait in a temporary database, so that memory stays bounded."""

    def __init__(self) -> None:
        self._waiting = sqlite3.connect("")
        self._waiting.execute("create table halves (id, is_request, place, record)")
        self._waiting.execute("create index by_id on halves (id, is_request)")

    def close(self) -> None:
        self._waiting.close()

    def join(self, record: dict[str, Any], where: str) -> dict[str, Any] | None:
        """The record, with its other half if it has one. None until that has come."""
        is_request = "body" in record
        has_request = is_request or "request" in record or "messages" in record
        if "custom_id" not in record or has_request == ("response" in record or "error" in record):
            return record
        if has_request and not is_request:
            return record
        name, execute = json.dumps(record["custom_id"]), self._waiting.execute
        query = "select rowid, record from halves where id = ? and is_request = ?"
        if other := execute(query, (name, not is_request)).fetchone():
            execute("delete from halves where rowid = ?", other[:1])
            return {**json.loads(other[1]), **record}
        row = name, is_request, json.dumps(where), json.dumps(record, default=str)
        execute("insert into halves values (?, ?, ?, ?)", row)
        return None

    def unmatched(self) -> Iterator[tuple[str, UnusableError]]:
        for is_request, where in self._waiting.execute("select is_request, place from halves"):
            missing = "output" if is_request else "input"
            reason = f"it is half of a batch. Give the batch's {missing} file too"
            yield json.loads(where), UnusableError(reason)
