"""Loading MNIST, CIFAR-10 and the Inception weights, from `--data-dir` or a download cache."""

import gzip
import hashlib
import logging
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pooch
import safetensors.numpy

from ugp.data.messages import Arrays
from ugp.errors import BadInputError, FailedError

logger = logging.getLogger(__name__)

_MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_CIFAR, _INCEPTION = "cifar-10-binary.tar.gz", "inception_v3.tv_in1k.safetensors"
_INCEPTION_SHA256 = "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb"
_MNIST_MD5 = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
DOWNLOADS = {name: (_MNIST_URL + name, f"md5:{md5}") for name, md5 in _MNIST_MD5.items()} | {
    _CIFAR: (f"https://www.cs.toronto.edu/~kriz/{_CIFAR}", "md5:c32a1d4ab5d03f1284b67883e8d87530"),
    _INCEPTION: (
        "https://huggingface.co/timm/inception_v3.tv_in1k/resolve/main/model.safetensors",
        f"sha256:{_INCEPTION_SHA256}",
    ),
}
# Digests of the decompressed content, so that a recompressed copy is also accepted.
MNIST_SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
_SUBDIRECTORIES = ("", "mnist", "MNIST", "MNIST/raw", "cifar-10-batches-bin")
_DOWNLOAD_HINT = "without --data-dir it is downloaded"
_MAX_FILE_BYTES = 50_000_000
_CIFAR_BATCH_SHAPE = (10_000, 1 + 3 * 32 * 32)
_CIFAR_TRAINING = [f"data_batch_{index}.bin" for index in range(1, 6)]
_CIFAR_TEST = "test_batch.bin"


def load_data(experiment: str, directory: Path | None, *, inception: bool) -> Arrays:
    """Return the arrays that `experiment` needs. If `directory` is None, they are downloaded."""
    if directory and not directory.is_dir():
        raise BadInputError(f"--data-dir must be a directory, got {directory}")
    if experiment == "cifar10":
        return _load_cifar(directory) | (_load_inception(directory) if inception else {})
    return {} if experiment in ("sine", "gaussians") else _load_mnist(directory)


def _load_mnist(directory: Path | None) -> Arrays:
    arrays = {}
    for name, digest in MNIST_SHA256.items():
        names = [f"{name}.gz", name, name.replace("-idx", ".idx")]
        if not (path := _find_file(directory, names) if directory else _download_file(names[0])):
            raise BadInputError(f"{directory} has no {names[0]}; {_DOWNLOAD_HINT}")
        open_file = gzip.open if path.suffix == ".gz" else open
        with _wrap_read_errors(path), open_file(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES)
            if hashlib.sha256(content).hexdigest() != digest:
                raise ValueError("its SHA-256 does not match MNIST's")
        offset, shape = (16, (-1, 28, 28)) if "images" in name else (8, (-1,))
        arrays[name.split("-idx")[0]] = np.frombuffer(content, np.uint8, -1, offset).reshape(shape)
    return arrays


def _load_cifar(directory: Path | None) -> Arrays:
    """Return the training and held-out images, as uint8 with shape [N, 3, 32, 32].

    Unpacked batches have no published checksums, so only their layout is validated.
    """
    names, batches = [*_CIFAR_TRAINING, _CIFAR_TEST], {}
    if archive := _find_file(directory, [_CIFAR]) if directory else _download_file(_CIFAR):
        with _wrap_read_errors(archive), tarfile.open(archive, "r|gz") as members:
            _verify_checksum(archive, _CIFAR)
            for member in members:
                name = Path(member.name).name
                if name in names and (file := members.extractfile(member)):
                    batches[name] = _parse_batch(file.read())
    else:
        for name in names:
            if path := _find_file(directory, [name]):
                with _wrap_read_errors(path), path.open("rb") as stream:
                    batches[name] = _parse_batch(stream.read(_MAX_FILE_BYTES))
    if not (training := [batches[name] for name in _CIFAR_TRAINING if name in batches]):
        raise BadInputError(f"{directory} has neither {_CIFAR} nor {names[0]}; {_DOWNLOAD_HINT}")
    images = np.concatenate(training)
    if _CIFAR_TEST in batches:
        return {"train-images": images, "held-out-images": batches[_CIFAR_TEST]}
    is_held_out = np.arange(len(images)) % 6 == 5
    return {"train-images": images[~is_held_out], "held-out-images": images[is_held_out]}


def _parse_batch(content: bytes) -> np.ndarray:
    records = np.frombuffer(content, np.uint8)
    if len(records) != np.prod(_CIFAR_BATCH_SHAPE):
        raise ValueError(f"expected {np.prod(_CIFAR_BATCH_SHAPE):,} bytes, got {len(records):,}")
    records = records.reshape(_CIFAR_BATCH_SHAPE)
    if records[:, 0].max() > 9 or not records[:, 1:].any(1).all():
        raise ValueError("it has labels above 9, or blank images")
    return records[:, 1:].reshape(-1, 3, 32, 32)


def _load_inception(directory: Path | None) -> Arrays:
    path = _find_file(directory, [_INCEPTION]) or _download_file(_INCEPTION)
    with _wrap_read_errors(path):
        _verify_checksum(path, _INCEPTION)
    return {f"inception/{name}": array for name, array in safetensors.numpy.load_file(path).items()}


def _find_file(directory: Path | None, names: Sequence[str]) -> Path | None:
    paths = (directory / child / name for child in _SUBDIRECTORIES for name in names if directory)
    return next((path for path in paths if path.is_file()), None)


def _verify_checksum(path: Path, name: str) -> None:
    algorithm, digest = DOWNLOADS[name][1].split(":")
    if pooch.file_hash(path, algorithm) != digest:
        raise ValueError("its checksum does not match the published one")


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert errors from reading `path` into a `BadInputError` that names it."""
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error, tarfile.TarError) as error:
        raise BadInputError(f"{path} is damaged: {error}") from error


def _download_file(name: str) -> Path:
    (url, checksum), cache = DOWNLOADS[name], pooch.os_cache("ugp")
    if not (cache / name).exists():
        logger.info(f"Downloading {url} into {cache}")
    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(pooch.retrieve(url, checksum, name, cache))
    except (OSError, ValueError) as error:
        hint = ", or pass --inception-images 0" if name == _INCEPTION else ""
        raise FailedError(
            f"could not download {url} ({error}); "
            f"save it as {name} in a directory, and pass that as --data-dir{hint}"
        ) from error
