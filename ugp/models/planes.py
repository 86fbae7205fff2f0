"""The encoders of pictures and grids. Tasks whose planes have one shape and encoding share one."""

import torch
from torch import Tensor, nn

from ugp.models.normalizers import VECTOR_FEATURES
from ugp_envs.spec import Planes, TaskSpec

_ID_CHANNELS = 5  # four bits, and the rest of the byte
_MAX_MAP_CELLS = 100


def list_encoder_keys(spec: TaskSpec) -> list[str]:
    """Return the checkpoint key of the encoder of each of `spec.planes`."""
    keys = []
    for planes in spec.planes:
        shape = _get_input_shape(planes, spec.history)
        keys.append(f"{planes.encoding}_{'x'.join(map(str, shape))}")
    # Two cameras of one task differ in meaning, so they share no encoder.
    return [f"{key}_{keys[:index].count(key)}" for index, key in enumerate(keys)]


def build_planes_encoder(planes: Planes, history: int) -> nn.Module:
    """Return a map from normalized [N, C, H, W] to `VECTOR_FEATURES` values."""
    shape = _get_input_shape(planes, history)
    layers: list[nn.Module] = []
    if planes.encoding == "picture":
        layers += [nn.Conv2d(shape[0], 16, 8, 4, padding=2), nn.ReLU(inplace=True)]
    elif shape[1] * shape[2] > 4 * _MAX_MAP_CELLS:
        layers += [nn.Conv2d(shape[0], 16, 3, 2, padding=1), nn.ReLU(inplace=True)]
    else:  # a valid convolution still sees every cell
        layers += [nn.Conv2d(shape[0], 16, 3), nn.ReLU(inplace=True)]
    with torch.no_grad():
        while (maps := nn.Sequential(*layers)(torch.zeros(1, *shape)))[
            0, 0
        ].numel() > _MAX_MAP_CELLS:
            layers += [nn.Conv2d(maps.shape[1], 32, 3, 2, padding=1), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, FlattenChannelsLast(), nn.Linear(maps.numel(), VECTOR_FEATURES))


class FlattenChannelsLast(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.movedim(1, -1).flatten(1)


def _get_input_shape(planes: Planes, history: int) -> tuple[int, int, int]:
    channels, height, width = planes.channels_first_shape
    return (
        channels * {"picture": history, "ids": _ID_CHANNELS}.get(planes.encoding, 1),
        height,
        width,
    )
