"""Finds the files of an upload's checks, in the user's process."""

import json
from pathlib import Path

from opserve.errors import BadRequest
from opserve.extras import need

_TABLES = (".csv", ".tsv", ".parquet")


def check_files(path: Path) -> dict[str, Path | bytes]:
    """By the names that they are sent under. A folder is one of ONNX's data sets, or holds them."""
    if path.is_file():
        return {path.name: _table_as_check(path) if path.suffix.lower() in _TABLES else path}
    if not path.is_dir():
        raise BadRequest(f"There is no file or folder {path}; check the path of the checks.")
    folders = sorted(path.glob("test_data_set_*")) or [path.resolve()]
    found: dict[str, Path | bytes] = {
        f"{folder.name}/{file.name}": file
        for folder in folders
        for side in ("input", "output")
        for file in folder.glob(f"{side}_*.pb")
    }
    if not found:
        raise BadRequest(
            f"{path} has no test_data_set_*/output_0.pb; give that folder, or a JSON Lines file."
        )
    return found


def _table_as_check(path: Path) -> bytes:
    """Only a worker knows the model's types, so a CSV file's cells stay text."""
    need("pyarrow", "tables", "Reading checks from a table")
    from opserve.client.tables.readers import open_table

    reader, records = open_table(path), []
    for block in reader.blocks():
        for row, fault in block.faults.items():
            raise BadRequest(fault.at(reader.place(int(block.numbers[row]))), code="invalid_checks")
        records += block.own.to_pylist()
    return json.dumps({"table": records}, default=str).encode()
