"""Writes the logs of the server, the workers and the commands, as text or as one JSON object a line."""

import json
import logging
import re
import sys
import traceback
from datetime import UTC, datetime

# What a record may carry in `extra`.
_FIELDS = ("request_id", "model", "version", "method", "path", "status", "ms", "code", "caller", "address")
_OPS_PACKAGE = "opserve_ops"
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}


def configure_logging(log_format: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in ("opserve", _OPS_PACKAGE):
        logging.getLogger(package).setLevel(level.upper())
    logging.captureWarnings(True)


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a user cannot forge a line or drive the terminal."""
    return text.translate(_ESCAPES)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: vars(record)[name] for name in _FIELDS if name in vars(record)}


def _as_one_word(text: str) -> str:
    """Or a path with a space in it could pass for further fields, such as another caller."""
    return json.dumps(text, ensure_ascii=False) if re.search(r'[ "]', text) else text


def _traceback(record: logging.LogRecord) -> str | None:
    """An error from a request or an op may quote a tensor, so it is shown without its message."""
    error = record.exc_info[1] if record.exc_info else None
    if error is None:
        return None
    if "request_id" in vars(record) or record.name.startswith(_OPS_PACKAGE):
        frames = "".join(traceback.format_tb(error.__traceback__))
        return f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
    return "".join(traceback.format_exception(error)).rstrip()


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={_as_one_word(str(value))}" for name, value in _fields(record).items())
        text = printable(record.getMessage() + fields)
        line = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:7} {text}"
        return f"{line}\n{trace}" if (trace := _traceback(record)) else line


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        exception = {"exception": trace} if (trace := _traceback(record)) else {}
        return json.dumps(entry | _fields(record) | exception)
