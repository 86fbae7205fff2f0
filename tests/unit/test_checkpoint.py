"""The checkpoint format."""

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from tests.learners import make_settings
from ugp.errors import BadInputError
from ugp.storage.checkpoint import Checkpoint, Counters
from ugp_envs.spec import TaskSpec

SMALL = Checkpoint(
    settings=make_settings(),
    specs={"Catch": TaskSpec(3), "CatchMirrored": TaskSpec(4, 7)},
    counters=Counters(steps=5, updates=4, episodes=3, seconds=2.5),
    agent={"trunk.0.weight": np.arange(6, dtype=np.float32).reshape(2, 3).T},
    optimiser={"trunk.0.weight/count": np.array(4, np.float32)},
)


def get_contents(checkpoint):
    arrays = {
        name: array.tolist() for name, array in (checkpoint.agent | checkpoint.optimiser).items()
    }
    return checkpoint.settings, checkpoint.specs, checkpoint.counters, arrays


def test_a_checkpoint_opens_as_it_was_saved(tmp_path):
    SMALL.save(tmp_path / "saved")
    assert get_contents(Checkpoint.load(tmp_path / "saved")) == get_contents(SMALL)


@given(position=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_damage_anywhere_is_noticed_or_harmless(tmp_path_factory, position, cut):
    path = tmp_path_factory.mktemp("damaged") / "saved"
    SMALL.save(path)
    content = bytearray(path.read_bytes())
    index = int(position * len(content))
    content[index] ^= 4
    path.write_bytes(content[:index] if cut else content)
    try:
        loaded = Checkpoint.load(path)
    except BadInputError as error:
        assert str(path) in str(error)
    else:
        assert get_contents(loaded) == get_contents(SMALL)


def test_a_newer_format_is_refused_as_such(tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "newer", {"format_version": "99"})
    with pytest.raises(BadInputError, match="format 99, newer"):
        Checkpoint.load(tmp_path / "newer")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("no space")

    (tmp_path / "saved").write_text("old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        SMALL.save(tmp_path / "saved")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
