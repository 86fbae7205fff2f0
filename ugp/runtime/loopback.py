"""The environment variables under which a Ray cluster binds and contacts loopback only."""

import os
import secrets
import site
from pathlib import Path


def get_client_environment() -> dict[str, str]:
    """Return the variables for a cluster and its drivers: loopback, and a new random token."""
    return {
        # Despite its name, this is Ray's switch for listening beyond loopback on every system.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        # A head sends one report even when reporting is disabled, unless the URL is invalid.
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


def get_head_environment(home_directory: Path) -> dict[str, str]:
    """Write a cluster config to `home_directory`, and return the further variables for a head.

    A head queries cloud metadata addresses unless its home directory holds a cluster config.
    """
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home_directory),
        # Workers still find user site-packages and caches in the real home directory.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
    }
