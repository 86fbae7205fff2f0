"""A local run binds and contacts loopback only, requires a token, and cleans up."""

import ipaddress
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests import runs

TRAIN = ("ugp", "train", "--tasks", "Catch", "--actors", 1, "--run-dir", "run")

# Runs in every Python process of the run. It logs each contact, and blocks those beyond loopback.
AUDIT_HOOK = """
import os, sys

def audit_event(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    with open(os.environ["CONTACTS"], "a") as log:
        print(host, file=log)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError("not loopback")

sys.addaudithook(audit_event)
with open(os.environ["CONTACTS"] + ".audited", "a") as log:
    print(*sys.orig_argv, file=log)
"""

QUERY_GCS = """
import sys, grpc
from ray.core.generated import gcs_service_pb2 as messages, gcs_service_pb2_grpc as services
service = services.NodeInfoGcsServiceStub(grpc.insecure_channel(sys.argv[1]))
headers = [("authorization", f"Bearer {token}") for token in sys.argv[2:]]
try:
    service.GetClusterId(messages.GetClusterIdRequest(), timeout=20, metadata=headers)
    print("answered")
except grpc.RpcError as error:
    print(error.code().name)
"""


def is_loopback(host):
    if host == "localhost":
        return True
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_a_local_run_is_isolated_and_cleans_up(start, tmp_path):
    home, contacts = tmp_path / "home", tmp_path / "contacts"
    home.mkdir()
    contacts.touch()
    (tmp_path / "sitecustomize.py").write_text(AUDIT_HOOK)
    path = ":".join([str(tmp_path), *sys.path])
    command = start(*TRAIN, env={"HOME": str(home), "PYTHONPATH": path, "CONTACTS": str(contacts)})
    command.wait_for(lambda: runs.read_episodes(tmp_path / "run"))

    processes, sockets = command.list_processes(), []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()
    assert sum(socket.status == psutil.CONN_LISTEN for socket in sockets) >= 4
    assert all(
        is_loopback(address.ip)
        for socket in sockets
        for address in (socket.laddr, socket.raddr)
        if address
    )

    (raylet,) = (process for process in processes if process.name() == "raylet")
    address = re.search(r"--gcs-address=(\S+)", " ".join(raylet.cmdline()))[1]
    ray_home, token = Path(raylet.environ()["HOME"]), raylet.environ()["RAY_AUTH_TOKEN"]
    for tokens, expected in (([], "UNAUTHENTICATED"), ([token], "answered")):
        client = start(sys.executable, "-c", QUERY_GCS, address, *tokens)
        assert (client.wait(), client.stdout.strip()) == (0, expected), client.stderr

    command.process.terminate()
    command.wait()
    audited = Path(f"{contacts}.audited").read_text()
    assert "agent.py" in audited and "ugp.runtime.embedded" in audited
    assert set(contacts.read_text().split()) <= {"127.0.0.1", "::1", "localhost"}
    assert not command.list_processes() and not ray_home.exists()
    assert not list(home.glob("*ray*"))


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.slow
def test_no_system_call_names_an_address_beyond_loopback(start, tmp_path):
    trace = (
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=bind,connect,sendto",
        "-s0",
        "-o",
        "calls",
    )
    command = start(*trace, *TRAIN, "--steps", "1k")
    assert command.wait() == 0, command.stderr
    hosts = re.findall(
        r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "calls").read_text()
    )
    assert len(hosts) > 10 and {host for host in hosts if not is_loopback(host)} == set()
