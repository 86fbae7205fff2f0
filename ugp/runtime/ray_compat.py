"""Every use of a private Ray API. `tests/integration/test_ray_compat.py` is the contract."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

_GCS_TIMEOUT_SECONDS = 30


def reload_environment_variables() -> None:
    """Make an already imported Ray read its `RAY_*` variables again, which it caches."""
    if "ray" in sys.modules:
        importlib.reload(sys.modules["ray._private.ray_constants"])
        core = sys.modules["ray._raylet"]
        core.Config.initialize("")
        core.AuthenticationTokenLoader.instance().reset_cache()


def start_head(
    directory: Path, *, cores: int, object_store_bytes: int, worker_script: str | None
) -> str:
    """Start a head with its sockets and logs in `directory`, and return its address.

    Unlike `ray.init`, this starts no autoscaler and no dashboard, which one node does not need.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class HeadNode(Node):
        def start_api_server(self, **_: Any) -> None:
            pass

    parameters = RayParams(
        num_cpus=cores,
        object_store_memory=object_store_bytes,
        temp_dir=str(directory),
        worker_path=worker_script,
        no_monitor=True,
    )
    return HeadNode(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True).address


def run_worker(arguments: list[str]) -> None:
    """Run Ray's worker in this process, with the `arguments` that the raylet gave its script."""
    reload_environment_variables()
    sys.argv[1:] = arguments
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__", alter_sys=True)


def is_gcs_reachable(address: str, timeout: float) -> bool:
    """Return whether a gRPC server answers at `address`, resolved as `ray.init` would."""
    import grpc
    from ray._private.grpc_utils import init_grpc_channel
    from ray._private.services import canonicalize_bootstrap_address

    options = [("grpc.enable_http_proxy", 0)]
    try:
        with init_grpc_channel(str(canonicalize_bootstrap_address(address)), options) as channel:
            grpc.channel_ready_future(channel).result(timeout)
    except (grpc.FutureTimeoutError, OSError, ValueError):
        return False
    return True


def has_autoscaler_v2() -> bool:
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    return is_autoscaler_v2()


def get_infeasible_resources() -> set[str]:
    """Return the resource names in the requests that the autoscaler v2 cannot satisfy."""
    from ray._private.worker import global_worker
    from ray.core.generated import autoscaler_pb2

    worker: Any = global_worker
    reply = autoscaler_pb2.GetClusterStatusReply.FromString(  # type: ignore[attr-defined]
        worker.gcs_client.get_cluster_status(timeout_s=_GCS_TIMEOUT_SECONDS)
    )
    requests = reply.autoscaling_state.infeasible_resource_requests
    return {name for request in requests for name in request.resources_bundle}


def get_free_resources_by_node() -> dict[str, dict[str, float]]:
    """Return the unreserved resources of each live node, by node id."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


def create_node_preference(node_id: str | None) -> Any:
    """Return a scheduling strategy that uses `node_id` unless that node is dead or full."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return node_id and NodeAffinitySchedulingStrategy(node_id, True, _spill_on_unavailable=True)


def is_head_node(node: dict[str, Any]) -> bool:
    """Return whether an entry of `ray.nodes()` describes the head."""
    return "node:__internal_head__" in node["Resources"]


def ping_actor(handle: Any) -> Any:
    """Return an object ref that resolves once the actor can run a method."""
    return handle.__ray_ready__.remote()
