"""Loading and downloading the data sets. The only server is one on the loopback interface."""

import gzip
import hashlib
import http.server
import io
import tarfile
import threading
from functools import partial

import numpy as np
import pytest

from benchmarks.processes import CHECKOUT
from tests.experiments import make_cifar_batch, make_digits, write_mnist
from ugp.errors import BadInputError, FailedError
from ugp.whathow.experiments import data

LABELS_FILE = "t10k-labels-idx1-ubyte.gz"
load_data = partial(data.load_data, inception=False)


@pytest.fixture
def mnist(tmp_path, monkeypatch):
    (directory := tmp_path / "copy").mkdir()
    monkeypatch.setattr(data, "MNIST_SHA256", write_mnist(directory, make_digits(60)))
    return directory


@pytest.fixture
def requested_paths(mnist, tmp_path, monkeypatch):
    """Serve the files in `mnist` instead of the real hosts, and yield the requested URL paths."""
    paths = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            paths.append(self.path)

    with tarfile.open(mnist / "cifar-10-binary.tar.gz", "w:gz", compresslevel=1) as archive:
        for seed, name in enumerate(["test_batch.bin", "data_batch_1.bin"]):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content := make_cifar_batch(seed))
            archive.addfile(member, io.BytesIO(content))
    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=mnist)) as server:
        host = f"http://127.0.0.1:{server.server_port}"
        checksums = {
            path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in mnist.iterdir()
        }
        downloads = {
            name: (f"{host}/{name}", f"md5:{checksums.get(name)}") for name in data.DOWNLOADS
        }
        monkeypatch.setattr(data, "DOWNLOADS", downloads)
        monkeypatch.setattr(data.pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield paths
        server.shutdown()


def test_download_is_cached_and_repeated_if_corrupted(requested_paths, tmp_path):
    for _ in range(2):
        np.testing.assert_equal(load_data("split", None), make_digits(60))
    assert len(requested_paths) == 4
    (tmp_path / "cache" / LABELS_FILE).write_bytes(b"corrupted")
    np.testing.assert_equal(load_data("split", None), make_digits(60))
    assert requested_paths[4:] == [f"/{LABELS_FILE}"]
    cifar = load_data("cifar10", None)
    assert cifar["held-out-images"][0].tobytes() == make_cifar_batch(0)[1:3073]
    assert cifar["train-images"][-1].tobytes() == make_cifar_batch(1)[-3072:]


def test_failed_download_raises_and_is_not_cached(requested_paths, mnist, tmp_path):
    (mnist / LABELS_FILE).write_bytes(gzip.compress(b"other"))
    with pytest.raises(FailedError, match=f"could not download .*{LABELS_FILE}.*--data-dir"):
        load_data("split", None)
    assert not (tmp_path / "cache" / LABELS_FILE).exists()
    with pytest.raises(FailedError, match=r"404.*--inception-images 0"):
        load_data("cifar10", mnist, inception=True)


def test_mnist_loads_decompressed_and_from_torchvision_layout(mnist, tmp_path):
    (mnist / LABELS_FILE[:-3]).write_bytes(gzip.decompress((mnist / LABELS_FILE).read_bytes()))
    (mnist / LABELS_FILE).unlink()
    (tmp_path / "MNIST").mkdir()
    mnist.rename(tmp_path / "MNIST" / "raw")
    np.testing.assert_equal(load_data("permuted", tmp_path), make_digits(60))


@pytest.mark.parametrize(
    "corrupt",
    [lambda c: c[:-9], lambda c: b"", lambda c: b"<html>", lambda c: gzip.compress(b"\0" * 18)],
)
def test_corrupted_mnist_error_names_the_file(mnist, corrupt):
    (mnist / LABELS_FILE).write_bytes(corrupt((mnist / LABELS_FILE).read_bytes()))
    with pytest.raises(BadInputError, match=f"{LABELS_FILE} is damaged"):
        load_data("split", mnist)


@pytest.mark.parametrize(
    "corrupt", [lambda c: c[:-3073], lambda c: b"\x0a" + c[1:], lambda c: c[:-9000] + bytes(9000)]
)
def test_corrupted_cifar_error_names_the_file(tmp_path, corrupt):
    (tmp_path / "data_batch_1.bin").write_bytes(corrupt(make_cifar_batch()))
    with pytest.raises(BadInputError, match=r"data_batch_1\.bin is damaged"):
        load_data("cifar10", tmp_path)


@pytest.mark.parametrize("experiment", ["split", "cifar10"])
def test_missing_local_data_does_not_trigger_download(requested_paths, tmp_path, experiment):
    with pytest.raises(BadInputError, match="without --data-dir it is downloaded"):
        load_data(experiment, tmp_path)
    assert not requested_paths


def test_one_sixth_is_held_out_without_test_batch(tmp_path):
    (tmp_path / "data_batch_3.bin").write_bytes(make_cifar_batch())
    assert [len(images) for images in load_data("cifar10", tmp_path).values()] == [8334, 1666]


def test_real_mnist_matches_checksums():
    if not (directory := CHECKOUT.parent / "shared" / "data").is_dir():
        pytest.skip("needs a copy of MNIST in ../shared/data")
    arrays = load_data("split", directory)
    assert arrays["train-images"].shape == (60_000, 28, 28)
    assert arrays["t10k-labels"][:5].tolist() == [7, 2, 1, 0, 4]
