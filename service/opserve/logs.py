"""Log lines for a terminal, or one JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime

# What a record may carry in `extra`.
_FIELDS = ("request_id", "model", "version", "method", "path", "status", "ms")
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}


def configure_logging(log_format: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("opserve").setLevel(level.upper())
    logging.captureWarnings(True)


def printable(text: str) -> str:
    """Names come from users, and must not forge a line or drive the terminal."""
    return text.translate(_ESCAPES)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: vars(record)[name] for name in _FIELDS if name in vars(record)}


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in _fields(record).items())
        text = printable(record.getMessage() + fields)
        line = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:7} {text}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        exception = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(entry | _fields(record) | exception)
