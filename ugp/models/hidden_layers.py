"""A network's hidden units: where each is computed, which weights read it, and how active it is.

The structure is traced from forward passes, so it covers a user's trunk too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d)
_OUTPUT = ""  # the name under which the network's output is traced


class OutgoingWeights(NamedTuple):
    """Axis 1 of the parameter `name` reads `units[i]` at index i, or no unit where that is −1."""

    name: str
    units: Tensor


@dataclass(frozen=True)
class HiddenLayer:
    """A linear or convolutional layer. A unit is one of its output features or channels."""

    name: str
    module: nn.Module  # whose output a ReLU receives: the layer, or the normalisation after it
    unit_count: int
    incoming: list[str]  # the parameters whose axis 0 indexes the units
    # Empty where the units are summed with others, or pass through more than ReLU and pooling.
    outgoing: list[OutgoingWeights]


@torch.no_grad()
def find_hidden_layers(
    modules: Mapping[str, nn.Module], forward: Callable[[], Tensor], readout: Sequence[str]
) -> list[HiddenLayer]:
    """Return the layers among `modules` that `forward` calls.

    `readout` names the weights that read the result of `forward`. Each layer in turn outputs its
    units' indices, from 1, while all others output 0. The indices then appear in the inputs of the
    layers that read them.
    """
    layers = {name: m for name, m in modules.items() if isinstance(m, nn.Linear | nn.Conv2d)}
    norms = {name: m for name, m in modules.items() if isinstance(m, _NORMS)}
    baseline = _trace_inputs(layers, norms, forward, None)
    reached = {}
    for name in (name for name in layers if name in baseline):
        inputs = _trace_inputs(layers, norms, forward, name)
        reached[name] = {k: x for k, x in inputs.items() if not torch.equal(x, baseline.get(k, x))}
    result = []
    for name, inputs in reached.items():
        count = len(layers[name].weight)
        indices = torch.arange(1.0, count + 1)
        norm = next((k for k in norms if k in inputs and torch.equal(inputs[k], indices)), None)
        outgoing, is_exclusive = [], True
        for key in (key for key in inputs if key not in norms):
            changed = inputs[key] != baseline[key]
            others = (one[key] for other, one in reached.items() if other != name and key in one)
            is_exclusive &= not any(one[changed].any() for one in (baseline[key], *others))
            is_exclusive &= torch.equal(inputs[key][changed].unique(), indices)
            is_exclusive &= all(_has_plain_weight(layers[k]) for k in (name, key) if k != _OUTPUT)
            units = inputs[key].where(changed, 0).long().to(layers[name].weight.device) - 1
            weights = readout if key == _OUTPUT else [f"{key}.weight"]
            outgoing += [OutgoingWeights(weight, units) for weight in weights]
        incoming = [
            parameter_name
            for key in filter(None, (name, norm))
            for parameter_name, parameter in modules[key].named_parameters(key, recurse=False)
            if len(parameter) == count
        ]
        module = modules[norm or name]
        result.append(HiddenLayer(name, module, count, incoming, outgoing * is_exclusive))
    return result


@contextmanager
def record_activity(layers: Sequence[HiddenLayer]) -> Iterator[dict[str, Tensor]]:
    """Yield each layer's mean rectified outputs [units], as the maximum over calls in the block."""
    activity: dict[str, Tensor] = {}
    names = {layer.module: layer.name for layer in layers}

    def record(module: nn.Module, _: Any, output: Tensor) -> None:
        means = _to_rows(module, output.float()).relu().mean(0)
        activity[names[module]] = means.maximum(activity.get(names[module], means))

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(record))
        yield activity


def find_dormant_units(activity: Tensor, threshold: float) -> Tensor:
    """Return whether each unit has at most `threshold` of its layer's mean `activity`."""
    return activity <= threshold * activity.mean()


def _trace_inputs(
    layers: Mapping[str, nn.Module],
    norms: Mapping[str, nn.Module],
    forward: Callable[[], Tensor],
    marked: str | None,
) -> dict[str, Tensor]:
    """Return the maximum of each module's input features, with the normalisations bypassed."""
    maxima: dict[str, Tensor] = {}
    names = {module: name for name, module in {**layers, **norms}.items()}

    def replace_output(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        inputs: Tensor = (*args, *kwargs.values())[0]
        name, values = names[module], _to_rows(module, inputs).amax(0).float().cpu()
        maxima[name] = values.maximum(maxima.get(name, values))
        if name in norms:
            return inputs
        replacement, axis = torch.zeros_like(output), _get_unit_axis(module)
        if name == marked:
            indices = torch.arange(1, output.shape[axis] + 1, device=output.device)
            replacement.movedim(axis, -1).copy_(indices)
        return replacement

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(replace_output, with_kwargs=True))
        maxima[_OUTPUT] = forward().amax(0).cpu()
    return maxima


def _has_plain_weight(layer: nn.Module) -> bool:
    """Return false for a grouped convolution, and for a weight that is computed from others."""
    return isinstance(layer.weight, nn.Parameter) and getattr(layer, "groups", 1) == 1


def _get_unit_axis(module: nn.Module) -> int:
    return -1 if isinstance(module, nn.Linear | nn.LayerNorm) else 1


def _to_rows(module: nn.Module, values: Tensor) -> Tensor:
    values = values.movedim(_get_unit_axis(module), -1)
    return values.reshape(-1, values.shape[-1])
