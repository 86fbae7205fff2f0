"""A new setting or a changed default must not alter how a stored run is read."""

import json

import pytest
import safetensors

from tests.runs import STORED
from ugp.config.fingerprint import compute_fingerprint, hash_json, select_learning_settings
from ugp.config.migrations import VALUES_BEFORE_ADDITION, migrate_settings
from ugp.config.schema import Settings
from ugp.storage.checkpoint import FORMAT_VERSION, Checkpoint

CHECKPOINTS = sorted(STORED.rglob("checkpoints/*.safetensors"))


def read_metadata(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def test_every_checkpoint_format_has_a_stored_example():
    versions = {int(read_metadata(path)["format_version"]) for path in CHECKPOINTS}
    assert versions == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: str(path.relative_to(STORED)))
def test_no_stored_run_takes_a_value_from_the_present_defaults(path):
    migrated = migrate_settings(json.loads(read_metadata(path)["run"])["settings"])
    assert migrated.keys() == Settings.model_fields.keys(), "add it to VALUES_BEFORE_ADDITION"
    assert Checkpoint.load(path).settings.model_dump(mode="json") == migrated


def test_the_entries_of_the_migration_table_never_change():
    """A new entry goes at the end, and extends neither number here."""
    assert hash_json(dict(list(VALUES_BEFORE_ADDITION.items())[:20]))[:8] == "f1b75228"


def test_adding_a_setting_keeps_the_fingerprint_of_a_stored_run():
    settings = Checkpoint.load(next(STORED.glob("format-3/checkpoints/*"))).settings
    assert compute_fingerprint(select_learning_settings(settings), {}, None)[:8] == "2353721b"
