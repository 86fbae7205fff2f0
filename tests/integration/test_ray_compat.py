"""The contract of each private Ray API in `ray_compat`. Run it before raising Ray's upper bound."""

import os
import re

import pytest
import ray

from benchmarks.cluster import find_free_port, local_cluster
from benchmarks.processes import CHECKOUT, wait_until
from ugp.runtime import ray_compat
from ugp.runtime.cluster import connect_cluster


@ray.remote(num_cpus=1)
class Probe:
    def get_node_id(self):
        return ray.get_runtime_context().get_node_id()


def test_no_other_module_uses_a_private_ray_api():
    pattern = r"ray\._|ray\.core|ray\.autoscaler|__ray_|__internal_|_temp_dir\b|_spill_on"
    paths = [path for path in (CHECKOUT / "ugp").rglob("*.py") if path.name != "ray_compat.py"]
    assert [
        path.name for path in paths if re.search(rf"(?<!\w)({pattern})", path.read_text())
    ] == []


def test_private_clusters_can_follow_each_other_and_keep_their_files_in_one_directory():
    """Each has a new token, which Ray would not read without `reload_environment_variables`."""
    for _ in range(2):
        with connect_cluster():
            (node,) = ray.nodes()
            assert re.search(r"/ugp-\w+/session_", node["RayletSocketName"])
            assert not ray_compat.has_autoscaler_v2()
        assert not os.path.exists(node["RayletSocketName"])  # noqa: PTH110


def test_the_queries_and_scheduling_on_an_autoscaled_cluster():
    with local_cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        cluster.start_autoscaled_head(cores=1, node_cores=1, max_nodes=1)
        for name, value in cluster.env.items():
            if name.startswith("RAY_"):
                patch.setenv(name, value)
        ray_compat.reload_environment_variables()
        assert ray_compat.is_gcs_reachable(cluster.env["RAY_ADDRESS"], timeout=30)
        assert not ray_compat.is_gcs_reachable(f"127.0.0.1:{find_free_port()}", timeout=1)
        dashboard = cluster.env["RAY_API_SERVER_ADDRESS"].removeprefix("http://")
        assert not ray_compat.is_gcs_reachable(dashboard, timeout=1)
        try:
            with connect_cluster() as capacity:
                assert capacity.is_autoscaled
                check_scheduling(capacity.learner_node)
        finally:
            patch.undo()
            ray_compat.reload_environment_variables()


def check_scheduling(head_id):
    strategy = ray_compat.create_node_preference(head_id)
    first = Probe.options(scheduling_strategy=strategy).remote()
    assert ray.get(ray_compat.ping_actor(first), timeout=60)
    assert ray.get(first.get_node_id.remote()) == head_id
    wait_until(lambda: not ray_compat.get_free_resources_by_node()[head_id].get("CPU"))

    second = Probe.options(scheduling_strategy=strategy).remote()
    assert ray.get(second.get_node_id.remote(), timeout=120) != head_id
    assert [node["NodeID"] for node in ray.nodes() if ray_compat.is_head_node(node)] == [head_id]

    assert "GPU" not in ray_compat.get_infeasible_resources()
    pending = Probe.options(num_gpus=1000).remote()
    wait_until(lambda: "GPU" in ray_compat.get_infeasible_resources())
    ray.kill(pending)
