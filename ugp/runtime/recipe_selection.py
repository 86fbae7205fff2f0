"""Selecting the recipe of a new run from its budget and the hardware."""

import shutil

from ugp.config.loading import Layer
from ugp.config.resolution import resolve
from ugp.config.schema import Budget
from ugp.errors import BadInputError
from ugp.runtime.cluster import connect_cluster, has_existing_cluster
from ugp.runtime.sizing import detect_device
from ugp_envs.atari import RomSpec

# The published scores that favour a deep trunk begin at 1M steps.
_MIN_LARGE_BUDGET = {"steps": 1_000_000, "episodes": 2000, "minutes": 2}
_MIN_LARGE_GPU_BYTES = 14 * 10**9  # the replay buffer takes 9 GB


def has_automatic_recipe(request: Layer) -> bool:
    """Return whether a new run of `request` may have more than one recipe."""
    if "recipe" in request or request.get("source"):
        return False
    try:
        settings = resolve(request)
    except BadInputError:  # reported later, unless the request is valid for a stored run
        return False
    is_default_algorithm = (settings.preset, settings.loss) == ("default", "advantage")
    return is_default_algorithm and any(map(RomSpec.from_task, settings.tasks))


def select_recipe(request: Layer) -> Layer:
    """Return the `recipe` setting to add to `request`, or nothing to keep the default."""
    if not has_automatic_recipe(request):
        return {}
    settings = resolve(request)
    is_long = any(
        (getattr(settings, unit) or 0) >= _MIN_LARGE_BUDGET[unit] for unit in Budget.model_fields
    )
    return {"recipe": "large"} if is_long and _has_large_gpu(settings.device) else {}


def _has_large_gpu(device: str) -> bool:
    """A GPU on another node is assumed to be large, and one that has not joined is not counted."""
    if device == "cpu":
        return False
    is_private = not has_existing_cluster()
    if not is_private and device == "auto":
        with connect_cluster() as capacity:
            if not capacity.gpus:
                return False
    if not shutil.which("nvidia-smi"):  # saves the import of torch
        return not is_private
    local_device, memory_bytes = detect_device(use_gpu=True)
    return local_device == "cuda" and memory_bytes >= _MIN_LARGE_GPU_BYTES
