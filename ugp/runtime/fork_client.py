"""The script that a private cluster runs as a worker. It passes its arguments to `fork_server`."""

import json
import os
import socket
import sys

ADDRESS_VARIABLE = "UGP_FORK_SERVER"


def request_worker(arguments: list[str]) -> bool:
    """Wait until the forked worker ends. Return False if no server listens."""
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(os.environ[ADDRESS_VARIABLE]):
            return False
        connection.sendall(json.dumps([arguments, dict(os.environ)]).encode() + b"\n")
        connection.recv(1)
    return True


if __name__ == "__main__":
    # A worker with a runtime environment may need other modules than the server has imported.
    if "--runtime-env-hash=0" not in sys.argv or not request_worker(sys.argv[1:]):
        from ugp.runtime.ray_compat import run_worker

        run_worker(sys.argv[1:])
