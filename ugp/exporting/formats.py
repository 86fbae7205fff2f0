"""Choosing the export format, and overwriting nothing but an earlier export."""

from pathlib import Path

from ugp.config.schema import ExportOptions
from ugp.config.task_selection import match_task
from ugp.errors import BadInputError
from ugp.storage.atomic_io import create_parent_directory, replace_atomically
from ugp.storage.checkpoint import Checkpoint


def export_agent(checkpoint: Checkpoint, options: ExportOptions, out: Path) -> None:
    names = options.tasks or checkpoint.specs
    tasks = list(dict.fromkeys(match_task(name, checkpoint.specs) for name in names))
    checkpoint = checkpoint.for_inference(precision="float32")
    if options.format == "onnx":
        if out.is_dir() or (out.exists() and out.stat().st_size and not _is_onnx_export(out)):
            raise BadInputError(f"{out} exists and was not written by ugp; choose another --out")
        from ugp.exporting.onnx import write_onnx as write
    else:
        settings = checkpoint.settings
        if settings.state_size or settings.loss == "sac":
            feature = "a gru core" if settings.state_size else "the sac loss's squashed actions"
            raise BadInputError(f"an rlmodule cannot hold {feature}; use --format onnx")
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise BadInputError(f"{out} exists; an rlmodule needs a new or empty directory")
        from ugp.exporting.rllib import write_rlmodule as write
    create_parent_directory(out)
    with replace_atomically(out) as temporary:
        write(checkpoint, tasks, temporary)


def _is_onnx_export(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return False
    return {"tasks", "actions"} <= {entry.key for entry in model.metadata_props}
