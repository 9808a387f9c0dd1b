"""Reads the file of named tokens in the server, and reads it again when it changes."""

import asyncio
import hashlib
import logging
import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from opserve.errors import BadRequest
from opserve.http.identity import Identity

_EMPTY_TOKEN = hashlib.sha256(b"").digest()

log = logging.getLogger(__name__)


class _Entry(BaseModel):
    """An unknown key is refused, because `model` for `models` would grant every model."""

    model_config = ConfigDict(extra="forbid", strict=True)

    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=128)]
    sha256: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[0-9a-fA-F]{64}$")]
    role: Literal["admin", "infer"]
    models: list[str] | None = None


class _Document(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    token: list[_Entry] = Field(default_factory=list)


class TokenFile:
    def __init__(self, path: Path) -> None:
        """Raises BadRequest for a file that is missing or faulty."""
        self._path = path
        self._used = self._seen = self._read()
        self._by_hash = self._parse(self._used)

    def find(self, token: bytes) -> Identity | None:
        return self._by_hash.get(hashlib.sha256(token).digest())

    async def poll(self) -> None:
        """Takes a change once two reads in a row agree, since a file is empty while it is being written."""
        before, self._seen = self._seen, await asyncio.to_thread(self._read)
        if self._seen == before != self._used:
            self._used = self._seen
            try:
                self._by_hash = self._parse(self._used)
                log.info("The tokens were read again. Tokens: %d.", len(self._by_hash))
            except BadRequest as error:
                log.error("%s Until then the earlier tokens apply.", error.message)

    def _read(self) -> bytes | str:
        """The content, or why there is none."""
        try:
            return self._path.read_bytes()
        except OSError as error:
            return str(error.strerror)

    def _parse(self, content: bytes | str) -> dict[bytes, Identity]:
        if isinstance(content, str):
            raise self._fault(f"cannot be read ({content}); check the path")
        try:
            entries = _Document.model_validate(tomllib.loads(content.decode("utf-8-sig"))).token
        except UnicodeDecodeError:
            raise self._fault("is not UTF-8 text; save it in that encoding") from None
        except tomllib.TOMLDecodeError as error:
            raise self._fault(f"is not valid TOML: {error}; `opserve token NAME` prints an entry") from None
        except ValidationError as error:
            raise self._fault(_explain(error)) from None
        by_hash: dict[bytes, Identity] = {}
        for entry in entries:
            if (digest := bytes.fromhex(entry.sha256)) in by_hash or digest == _EMPTY_TOKEN:
                whose = "an empty token" if digest == _EMPTY_TOKEN else repr(by_hash[digest].name)
                raise self._fault(f"gives {entry.name!r} the hash of {whose}; make a token for it")
            patterns = None if entry.models is None else tuple(entry.models)
            by_hash[digest] = Identity(entry.name, entry.role == "admin", patterns)
        return by_hash

    def _fault(self, fault: str) -> BadRequest:
        return BadRequest(f"The --tokens file {self._path} {fault}.", code="invalid_tokens")


def _explain(error: ValidationError) -> str:
    """Without the value, which may be a token that was pasted in the place of its hash."""
    fault = error.errors()[0]
    match fault["loc"]:
        case ("token", int(position), key, *_):
            reason = (
                "it must be 64 hex digits" if fault["type"] == "string_pattern_mismatch" else fault["msg"]
            )
            keys = "the keys are name, sha256, role and models"
            return f"has a fault in {key!r} of token {position + 1} ({reason}); {keys}"
    return f"has a stray {fault['loc'][0]!r}; start each entry with [[token]]"
