"""Finding the cores and GPUs that no job has reserved, for tasks that reserve none themselves.

Ray has no preemption. A task that reserves nothing lets a later training job start immediately.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ugp.runtime import ray_compat
from ugp.runtime.capacity import MAX_RUNS_PER_GPU

_BYTES_PER_TASK = 2**30

ResourcesByNode = dict[str, dict[str, float]]


class Slot(NamedTuple):
    node_id: str
    device: str


def find_idle_slots(occupied: Iterable[Slot], threads: int, *, use_gpu: bool) -> list[Slot]:
    """Return one entry for each further task that the cluster has room for."""
    import ray

    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    slots = count_slots(totals, ray_compat.get_free_resources_by_node(), threads, use_gpu=use_gpu)
    used = Counter(occupied)
    return list((slots - used).elements())[: max(0, slots.total() - used.total())]


def count_slots(
    totals: ResourcesByNode, free: ResourcesByNode, threads: int, *, use_gpu: bool
) -> Counter[Slot]:
    """Return how many tasks fit in each slot. A fully reserved cluster still has room for one."""
    totals = {node_id: total for node_id, total in totals.items() if total.get("CPU")}
    use_gpu = use_gpu and any(total.get("GPU") for total in totals.values())
    slots: Counter[Slot] = Counter()
    for node_id, total in totals.items():
        idle, last_gpu = free.get(node_id, {}), int(total.get("GPU", 0)) - 1
        count = int(min(idle.get("CPU", 0) / threads, idle.get("memory", 0) / _BYTES_PER_TASK))
        if not use_gpu:
            slots[Slot(node_id, "cpu")] = count
        elif idle_gpus := int(idle.get("GPU", 0)):
            # Ray assigns GPUs from index 0, so the idle ones are probably the last.
            indices = range(min(max(1, count), idle_gpus * MAX_RUNS_PER_GPU))
            slots.update(Slot(node_id, f"cuda:{last_gpu - i % idle_gpus}") for i in indices)
    if slots.total() or not totals:
        return +slots
    largest = max(totals, key=lambda node_id: totals[node_id].get("GPU" if use_gpu else "CPU", 0))
    return Counter([Slot(largest, "cuda:0" if use_gpu else "cpu")])
