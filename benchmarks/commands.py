"""The command lines of ugp and of the peer libraries that it is compared with."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

UGP_COMMAND = (sys.executable, "-m", "ugp")
PEER_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ugp" / "peers"


@dataclass(frozen=True)
class Peer:
    """A peer library. `packages` go into its own virtual environment; with none, it uses ugp's."""

    module_name: str
    packages: tuple[str, ...] = ()
    torch_release: str = torch.__version__.split("+")[0]

    def build_command(self, mode: str, game: str, seed: int, directory: Path) -> list[str]:
        module = f"benchmarks.peers.{self.module_name}"
        return [self._prepare_python(), "-m", module, mode, game, str(seed), str(directory)]

    def _prepare_python(self) -> str:
        """Return the peer's interpreter, creating its environment if that is missing or stale."""
        if not self.packages:
            return sys.executable
        venv = PEER_CACHE / self.packages[0].split("==")[0]
        python, marker = str(venv / "bin" / "python"), venv / "installed"
        packages = [*self.packages, f"torch=={self.torch_release}", "ale-py==0.12.1"]
        requirements = " ".join([sys.version, *packages])
        if not marker.exists() or marker.read_text() != requirements:
            subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
            install = [python, "-m", "pip", "install", *packages]
            subprocess.run(install, check=True, stdout=sys.stderr)
            marker.write_text(requirements)
        return python


PEERS = {
    # Sample Factory needs `torch.jit.script`, which torch 2.16 lacks.
    "Sample Factory": Peer("sample_factory_appo", ("sample-factory==2.1.1",), "2.13.*"),
    "Stable-Baselines3": Peer(
        "stable_baselines", ("stable-baselines3==2.9.*", "opencv-python-headless")
    ),
    "RLlib": Peer("rllib_impala"),
}
SUITES_PEER = Peer(
    "stable_baselines_suites",
    ("sb3-contrib==2.9.*", "gymnasium==1.2.2", "metaworld", "minatar", "minigrid", "popgym"),
)


def build_train_command(directory: Path, *flags: object) -> list[str]:
    return [*UGP_COMMAND, "train", "--run-dir", str(directory), *map(str, flags)]
