"""Throughput and traffic with the actors in another network namespace, at 5 ms of latency.

Both namespaces are isolated from the host. They are joined by a pair of TUN devices and a relay
that delays and counts their packets, because `netem` is missing from many kernels.
"""

import fcntl
import json
import os
import queue
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.cluster import LEARNER_LABEL, Cluster, local_cluster
from benchmarks.measurement import ResultCache, print_table
from benchmarks.processes import CHECKOUT, wait_until
from ugp.storage.run_directory import list_checkpoints

_DELAY = 0.005  # seconds, in each direction
_LOCAL_IP, _REMOTE_IP = "10.77.0.1", "10.77.0.2"
_TUNSETIFF, _TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001
_ACTORS, _SECONDS = 4, 20


class _DelayedLink:
    """Forwards packets in one direction, and counts their bytes."""

    def __init__(self, source: int, sink: int) -> None:
        self.bytes = 0
        self._packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        threading.Thread(target=self._read_packets, args=(source,), daemon=True).start()
        threading.Thread(target=self._write_packets, args=(sink,), daemon=True).start()

    def _read_packets(self, source: int) -> None:
        with suppress(OSError):  # the remote namespace has ended
            while packet := os.read(source, 2**16):
                self.bytes += len(packet)
                self._packets.put((time.monotonic() + _DELAY, packet))

    def _write_packets(self, sink: int) -> None:
        with suppress(OSError):
            while True:
                due, packet = self._packets.get()
                if (delay := due - time.monotonic()) > 0:
                    time.sleep(delay)
                os.write(sink, packet)


def _open_tun_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADERS))
    return device


def _connect_namespaces(cluster: Cluster) -> tuple[list[str], _DelayedLink, _DelayedLink]:
    """Return the command prefix that enters the remote namespace, and the links to and from it."""
    holder = cluster.run("unshare", "--net", "sleep", "infinity").process.pid
    wait_until(lambda: not Path(f"/proc/{holder}/ns/net").samefile("/proc/self/ns/net"))
    local, remote = _open_tun_device("tun0"), _open_tun_device("tun1")
    nsenter = ["nsenter", f"--target={holder}", "--net"]
    subprocess.run(["ip", "link", "set", "tun1", "netns", str(holder)], check=True)
    for prefix, name, address in (([], "tun0", _LOCAL_IP), (nsenter, "tun1", _REMOTE_IP)):
        up = f"link set {name} mtu 9000 txqueuelen 10000 up"
        script = f"link set lo up\naddress add {address}/24 dev {name}\n{up}\n"
        subprocess.run([*prefix, "ip", "-batch", "-"], input=script.encode(), check=True)
    return nsenter, _DelayedLink(local, remote), _DelayedLink(remote, local)


def _measure_traffic(directory: Path) -> list[list[Any]]:
    rows = []
    with local_cluster({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}) as cluster:
        nsenter, outbound, inbound = _connect_namespaces(cluster)
        cluster.start_head(
            "--num-cpus=1", LEARNER_LABEL, f"--node-ip-address={_LOCAL_IP}", host=_LOCAL_IP
        )
        remote = cluster.add_node(
            f"--num-cpus={_ACTORS}", f"--node-ip-address={_REMOTE_IP}", prefix=nsenter
        )
        for placement in ("local", "central"):
            run = directory / placement
            flags = f"--actors={_ACTORS}", f"--predictor={placement}", "--checkpoint-seconds=2"
            command, samples = cluster.run("ugp", "train", *flags, "--run-dir", run), []
            for pause in (_SECONDS, 0):
                last = max([5000, *list_checkpoints(run / "checkpoints")])
                command.wait_for(lambda: max([0, *list_checkpoints(run / "checkpoints")]) > last)  # noqa: B023
                step = max(list_checkpoints(run / "checkpoints"))
                samples.append((step, time.monotonic(), inbound.bytes, outbound.bytes))
                time.sleep(pause)
            if len(remote.find_workers("Actor")) != _ACTORS:
                raise RuntimeError("some actors were not on the remote node")
            command.process.terminate()
            command.wait()
            steps, seconds, up, down = (b - a for a, b in zip(*samples, strict=True))
            lags = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("system/policy_lag")
            rows.append(
                [placement, steps / seconds, fmean(p.value for p in lags), up / steps, down / steps]
            )
    return rows


def _run_in_namespace(directory: Path) -> list[list[Any]]:
    command = ["unshare", "--net", "--map-root-user", sys.executable, "-m", __name__]
    return json.loads(subprocess.check_output([*command, directory], cwd=CHECKOUT))


def run_benchmark(results: ResultCache) -> None:
    rows = results.measure("distance", _run_in_namespace)
    headings = ["Predictor", "Steps/s", "Policy lag", "Bytes per step from actors", "To actors"]
    print_table(headings, [[name, *(f"{x:,.0f}" for x in figures)] for name, *figures in rows])


if __name__ == "__main__":
    print(json.dumps(_measure_traffic(Path(sys.argv[1]))))
