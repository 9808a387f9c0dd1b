"""Finds the files of an upload's checks, in the user's process."""

from pathlib import Path

from opserve.errors import BadRequest


def check_files(path: Path) -> dict[str, Path]:
    """By the names that they are sent under. A folder is one of ONNX's data sets, or holds them."""
    if path.is_file():
        return {path.name: path}
    if not path.is_dir():
        raise BadRequest(f"There is no file or folder {path}; check the path of the checks.")
    folders = sorted(path.glob("test_data_set_*")) or [path.resolve()]
    found = {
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
