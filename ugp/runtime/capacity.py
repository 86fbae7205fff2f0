"""The resources that a job may use: a whole cluster, or one run's share of it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ugp.runtime import ray_compat

MAX_RUNS_PER_GPU = 4


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """A snapshot. `read_current`, if set, returns a newer one."""

    cores: int
    learner_node_cores: int
    gpus: float
    memory: float = math.inf
    learner_node: str | None = None  # the id of the preferred node
    has_labelled_learner_node: bool = False
    cores_by_node: Mapping[str, int] = field(default_factory=dict)  # nodes with cores, by id
    worker_selector: dict[str, str] | None = None  # see `create_worker_selector`
    is_share: bool = False
    is_private: bool = False  # no node will ever join
    is_autoscaled: bool = False  # by the autoscaler v2, which reports infeasible requests
    read_current: Callable[[], "Capacity"] | None = field(default=None, compare=False)

    @property
    def can_request_nodes(self) -> bool:
        return not self.is_share and not self.is_private

    def get_current(self) -> "Capacity":
        if self.read_current is None:
            return self
        return replace(self.read_current(), read_current=self.read_current)

    def with_nodes(self, nodes: list[dict[str, Any]]) -> "Capacity":
        """Return the capacity of the live entries of `ray.nodes()` that have cores."""
        worker_selector = create_worker_selector(nodes)
        nodes = [node for node in nodes if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
        cores_by_node = {node["NodeID"]: int(node["Resources"]["CPU"]) for node in nodes}
        best = max(nodes, key=_rank_for_learner, default=None)
        return replace(
            self,
            cores=max(1, sum(cores_by_node.values())),
            learner_node_cores=cores_by_node[best["NodeID"]] if best else 1,
            gpus=sum(node["Resources"].get("GPU", 0) for node in nodes),
            memory=sum(node["Resources"].get("memory", 0) for node in nodes),
            learner_node=best["NodeID"] if best else None,
            has_labelled_learner_node=any(map(_has_learner_label, nodes)),
            cores_by_node=cores_by_node,
            worker_selector=worker_selector,
        )

    def is_infeasible(self, resource: str) -> bool:
        """Return whether no autoscaler will add a node for a pending request of `resource`."""
        return not self.is_autoscaled or resource in ray_compat.get_infeasible_resources()

    def get_max_concurrent_runs(self, run_memory: int) -> int:
        """Return how many runs fit at once, if each needs a core and `run_memory` bytes."""
        gpu_limit = self.gpus * MAX_RUNS_PER_GPU or math.inf
        return max(1, int(min(self.cores, self.memory / max(1, run_memory), gpu_limit)))

    def create_share(self, cores: int, *, run_count: int) -> "Capacity":
        """Return `cores` cores, and a GPU fraction of which `run_count` fit on the devices."""
        return replace(
            self,
            cores=cores,
            learner_node_cores=min(cores, self.learner_node_cores),
            gpus=self.gpus and 1 / math.ceil(run_count / self.gpus),
            learner_node=None,
            has_labelled_learner_node=False,
            is_share=True,
            read_current=None,
        )


def create_worker_selector(nodes: list[dict[str, Any]]) -> dict[str, str] | None:
    """Return a label selector that excludes the nodes without cores, such as KubeRay's head.

    Work that reserves no core can otherwise run there, even with a soft affinity: Ray falls back
    to any node if the preferred one is dead, or so new that its scheduler does not have it yet.
    """
    excluded = [n["NodeID"] for n in nodes if n["Alive"] and "CPU" not in n["Resources"]]
    return {"ray.io/node-id": f"!in({','.join(excluded)})"} if excluded else None


def _has_learner_label(node: dict[str, Any]) -> bool:
    return node["Labels"].get("ugp/role") == "learner"


def _rank_for_learner(node: dict[str, Any]) -> tuple[bool, bool, float, bool]:
    resources, is_head = node["Resources"], ray_compat.is_head_node(node)
    return _has_learner_label(node), "GPU" in resources, resources["CPU"], is_head
