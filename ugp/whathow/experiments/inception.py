"""Inception v3 (Szegedy et al., 2016), for inference from a file of weights.

The libraries that provide this network require torchvision, which pins the build of PyTorch.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

_STEM = "Conv2d_1a_3x3 Conv2d_2a_3x3 Conv2d_2b_3x3 max Conv2d_3b_1x1 Conv2d_4a_3x3 max"
_UNPADDED = {"Conv2d_2a_3x3", "Conv2d_4a_3x3"}
_STRIDED = {"Conv2d_1a_3x3", "Mixed_6a.branch3x3", "Mixed_6a.branch3x3dbl_3"}
_STRIDED |= {"Mixed_7a.branch3x3_2", "Mixed_7a.branch7x7x3_4"}


def _list_layers(name: str, length: int) -> str:
    return " ".join(f"{name}_{index}" for index in range(1, length + 1))


# A block concatenates its branches. A branch is a sequence of layers; a+b concatenates two.
_A = ["1x1", _list_layers("5x5", 2), _list_layers("3x3dbl", 3), "mean _pool"]
_B = ["3x3", _list_layers("3x3dbl", 3), "max"]
_C = ["1x1", _list_layers("7x7", 3), _list_layers("7x7dbl", 5), "mean _pool"]
_D = [_list_layers("3x3", 2), _list_layers("7x7x3", 4), "max"]
_E = ["1x1", "3x3_1 3x3_2a+3x3_2b", "3x3dbl_1 3x3dbl_2 3x3dbl_3a+3x3dbl_3b", "mean _pool"]
_BLOCKS = {"5b": _A, "5c": _A, "5d": _A, "6a": _B, "6b": _C, "6c": _C, "6d": _C, "6e": _C}
_BLOCKS |= {"7a": _D, "7b": _E, "7c": _E}


class Inception:
    def __init__(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self._classifier, self._dtype = (weights["fc.weight"], weights["fc.bias"]), dtype
        self._convolutions = {}
        for name in (key.removesuffix(".conv.weight") for key in weights if ".conv." in key):
            scale = weights[f"{name}.bn.weight"] / (weights[f"{name}.bn.running_var"] + 1e-3).sqrt()
            kernel = weights[f"{name}.conv.weight"] * scale[:, None, None, None]
            bias = weights[f"{name}.bn.bias"] - weights[f"{name}.bn.running_mean"] * scale
            kernel = kernel.to(dtype, memory_format=torch.channels_last)
            self._convolutions[name] = kernel, bias.to(dtype)

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features [N, 2048] and logits [N, 1000] of RGB `images` in [−1, 1]."""
        x = functional.interpolate(images, 299, mode="bilinear")
        x = self._run_branch(x.to(self._dtype, memory_format=torch.channels_last), "", _STEM)
        for name, branches in _BLOCKS.items():
            x = torch.cat([self._run_branch(x, f"Mixed_{name}.branch", b) for b in branches], 1)
        features = x.float().mean((2, 3))
        return features, functional.linear(features, *self._classifier)

    def _run_branch(self, x: Tensor, prefix: str, layers: str) -> Tensor:
        for layer in layers.split():
            if layer == "max":
                x = functional.max_pool2d(x, 3, 2)
            elif layer == "mean":
                x = functional.avg_pool2d(x, 3, 1, 1)
            else:
                parts = [self._run_convolution(x, prefix + name) for name in layer.split("+")]
                x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return x

    def _run_convolution(self, x: Tensor, name: str) -> Tensor:
        padding = "valid" if name in _STRIDED | _UNPADDED else "same"
        stride = 2 if name in _STRIDED else 1
        return functional.conv2d(x, *self._convolutions[name], stride, padding).relu_()
