import shutil
import sys

import hypothesis
import pytest
import torch

from benchmarks.processes import CHECKOUT, Command
from tests import runs
from ugp.cli.main import main
from ugp.runtime.embedded import start_embedded_cluster

hypothesis.settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)  # spinning threads are very slow when cores are shared


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def no_outside_cluster():
    """Tests never join a cluster that the developer's shell points to."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def start(tmp_path):
    """Starts commands in the background, and ends what is left of them after the test."""
    commands = []

    def start_command(*arguments, **options):
        commands.append(Command(*arguments, **{"cwd": tmp_path, **options}))
        return commands[-1]

    yield start_command
    for command in commands:
        command.kill()


@pytest.fixture(scope="class")
def ray_session():
    """Connects this process to a private Ray, which the API functions then share."""
    with start_embedded_cluster() as address:
        import ray

        ray.init(address)
        yield
        ray.shutdown()


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setattr(
        "ugp.runtime.cluster.start_embedded_cluster", lambda: pytest.fail("Ray started")
    )


@pytest.fixture
def isolated_imports(tmp_path, monkeypatch):
    """Undoes the imports from `tmp_path`, and the search directories that a test adds."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("ugp_envs.user_code._search_directories", [])
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def project(tmp_path, monkeypatch, isolated_imports):
    """A working directory with a user's module, and the runs and study that 4336bed wrote."""
    monkeypatch.chdir(path := shutil.copytree(runs.STORED / "project-3", tmp_path / "project"))
    return path


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys, without_ray, isolated_imports):
    """Runs a command that must be refused, and returns its message."""
    monkeypatch.chdir(tmp_path)

    def refuse(line):
        before = runs.take_snapshot(tmp_path)
        assert main(line.split()) == 2
        out, err = capsys.readouterr()
        assert runs.take_snapshot(tmp_path) == before and not out and err.count("\n") == 1
        return err

    return refuse


@pytest.fixture
def stored_run(tmp_path):
    """A copy of a finished run on both Catch tasks."""
    run = shutil.copytree(CHECKOUT / "tests" / "stored" / "format-1", tmp_path / "run")
    (run / ".lock").touch()
    return run
