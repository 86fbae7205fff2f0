"""Arrays and a JSON record in one safetensors file, with a format version and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ugp.data.messages import Arrays
from ugp.errors import BadInputError
from ugp.storage.atomic_io import write_atomically


def write_tensor_file(path: Path, version: int, record: dict[str, Any], arrays: Arrays) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    run = json.dumps(record)
    metadata = {"format_version": str(version), "run": run, "sha256": compute_digest(arrays, run)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_tensor_file(path: Path, max_version: int, remedy: str) -> tuple[dict[str, Any], Arrays]:
    """Return the record and the arrays. `remedy` ends the message for a damaged file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if (version := int(metadata["format_version"])) <= max_version:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                if compute_digest(arrays, metadata["run"]) != metadata["sha256"]:
                    raise ValueError("its checksum does not match")
                return json.loads(metadata["run"]), arrays
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise BadInputError(
            f"checkpoint {path} is damaged ({error}); move it away to {remedy}"
        ) from error
    raise BadInputError(
        f"checkpoint {path} has format {version}, newer than this ugp's {max_version}"
    )


def compute_digest(arrays: Arrays, text: str = "") -> str:
    hashed = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        hashed.update(f"{name}{array.dtype}{array.shape}".encode())
        hashed.update(np.asarray(array, order="C").data)
    return hashed.hexdigest()
