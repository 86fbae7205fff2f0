"""A multi-node Ray cluster on this machine, for benchmarks and tests. It uses loopback only."""

import json
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import CHECKOUT, Command
from ugp.runtime.loopback import get_client_environment, get_head_environment

LEARNER_LABEL = "--labels=ugp/role=learner"
# Given a range of ports, Ray probes each one on every address.
_NODE_FLAGS = ("--block", "--min-worker-port=0", "--max-worker-port=0")
# `ray start` refuses to join a cluster that stays on loopback. This script disables that check.
_JOIN_SCRIPT = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants))
scripts.ray_constants.ENABLE_RAY_CLUSTER = True
scripts.main()
"""
_FAKE_HEAD_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Cluster:
    """Its commands run in `checkout`, a copy of the project."""

    def __init__(self, home: Path, env: Mapping[str, str]) -> None:
        self.home, self.checkout = home.resolve(), home.resolve() / "checkout"
        for part in ("launch", "ugp", "envs"):
            shutil.copytree(CHECKOUT / part, self.checkout / part)
        shutil.copy(CHECKOUT / ".gitignore", self.checkout)
        self.env = get_client_environment() | get_head_environment(home) | dict(env)
        self.env["PYTHONPATH"] = str(self.checkout)
        self.commands: list[Command] = []
        self._port = find_free_port()  # of the next head

    def run(self, *arguments: object, env: Mapping[str, str] | None = None) -> Command:
        self.commands.append(Command(*arguments, cwd=self.checkout, env=self.env | dict(env or {})))
        return self.commands[-1]

    def start_head(
        self, *flags: str, host: str = "127.0.0.1", env: Mapping[str, str] | None = None
    ) -> Command:
        port, dashboard, self._port = self._port, find_free_port(), find_free_port()
        self.env.pop("RAY_ADDRESS", None)
        ports = f"--port={port}", f"--dashboard-port={dashboard}"
        self.head = self._start_node(
            ["ray"], ["--head", f"--temp-dir={self.home}/ray", *ports, *flags], env
        )
        self.env["RAY_ADDRESS"] = f"{host}:{port}"
        self.env["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{dashboard}"
        return self.head

    def start_autoscaled_head(self, *, cores: int, node_cores: int, max_nodes: int) -> Command:
        """Start a head whose autoscaler adds nodes on this machine, with Ray's fake provider."""
        node = {"CPU": node_cores, "object_store_memory": 2**27}
        config = {
            "cluster_name": "local",
            "max_workers": max_nodes,
            "idle_timeout_minutes": 0.1,
            "upscaling_speed": 1,
            "provider": {
                "type": "external",
                "module": "ray.autoscaler._private.fake_multi_node.node_provider"
                ".FakeMultiNodeProvider",
                "gcs_address": f"127.0.0.1:{self._port}",
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "launch_multiple": True,
                "head_node_id": _FAKE_HEAD_ID,
            },
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {
                    "resources": {"CPU": cores},
                    "node_config": {},
                    "max_workers": 0,
                },
                "actors": {"resources": node, "node_config": {}, "max_workers": max_nodes},
            },
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
        }
        for stage in (
            "initialization",
            "setup",
            "head_setup",
            "worker_setup",
            "head_start_ray",
            "worker_start_ray",
        ):
            config[f"{stage}_commands"] = []
        (path := self.home / "autoscaling.json").write_text(json.dumps(config))
        env = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        self.env["RAY_enable_autoscaler_v2"] = "1"
        env |= dict.fromkeys(
            ["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], _FAKE_HEAD_ID
        )
        return self.start_head(f"--num-cpus={cores}", f"--autoscaling-config={path}", env=env)

    def add_node(self, *flags: str, prefix: Sequence[str] = ()) -> Command:
        """Start a worker node. `prefix` is a wrapper command, such as `nsenter`."""
        return self._start_node(
            [*prefix, "python", "-c", _JOIN_SCRIPT],
            [f"--address={self.env['RAY_ADDRESS']}", *flags],
            None,
        )

    def _start_node(
        self, ray: Sequence[str], flags: Sequence[str], env: Mapping[str, str] | None
    ) -> Command:
        node_flags = (
            f"--dashboard-agent-listen-port={find_free_port()}",
            f"--object-store-memory={2**28}",
        )
        node = self.run(*ray, "start", *_NODE_FLAGS, *node_flags, *flags, env=env)
        node.wait_for(lambda: "Ray runtime started" in node.stdout + node.stderr)
        return node


@contextmanager
def local_cluster(env: Mapping[str, str] | None = None) -> Iterator[Cluster]:
    """Yield a cluster without a head. Every process that it starts is killed on exit."""
    # Ray's socket paths must be short, which TMPDIR often is not.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        cluster = Cluster(Path(home), env or {})
        try:
            yield cluster
        finally:
            for command in reversed(cluster.commands):
                command.kill(grace=0)
