"""Reads, scores and writes files of rows, in the user's process. Its modules need the `tables` extra."""

from pathlib import Path

from opserve.errors import BadRequest

FORMATS = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def format_of(path: Path) -> str:
    if (ending := path.suffix.lower()) not in FORMATS:
        raise BadRequest(f"{path} does not end in .csv, .parquet or .jsonl; save it as one of those.")
    return FORMATS[ending]
