"""Reads VGG-16 weights from MatConvNet, Keras or PyTorch files, into PyTorch's tensor layout."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from faceprobe.errors import import_extra
from faceprobe.models.weight_assignment import remove_wrapper_names
from faceprobe.models.weight_files import read_state_dict, translate_read_errors

CONVOLUTION_NAMES = [
    f"conv{block}_{i + 1}" for block, count in enumerate((2, 2, 3, 3, 3), 1) for i in range(count)
]
_CONVOLUTION_INDICES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
# Maps the layer names of torchvision and timm to those of `VGG`.
_PYTORCH_LAYER_NAMES = {
    **{
        f"features.{index}": name
        for index, name in zip(_CONVOLUTION_INDICES, CONVOLUTION_NAMES, strict=True)
    },
    **{"pre_logits.fc1": "fc6", "pre_logits.fc2": "fc7", "head.fc": "fc8"},
    **{"classifier.0": "fc6", "classifier.3": "fc7", "classifier.6": "fc8"},
}
_LAYER_NAMES = (*CONVOLUTION_NAMES, "fc6", "fc7", "fc8")
_HIDDEN_WEIGHT_KEYS = ("fc6.weight", "fc7.weight")
_EXPECTED_CONTENT = "VGG-16 weights (.mat, .h5, .pth or .safetensors)"

type LayerWeightsIterator = Iterator[tuple[str, Tensor, Tensor]]  # name, weight, bias


def read_vgg_weights(path: Path) -> dict[str, Tensor]:
    """Return a VGG-16 state dict from the MatConvNet, Keras or PyTorch file at `path`.

    The file name extension selects the format. The keys are `conv1_1.weight` to `fc8.bias`. The
    weights expect RGB images, and the input of fc6 flattened in channel, row, column order.
    """
    readers = {
        ".mat": _read_matconvnet_layers,
        ".h5": _read_keras_layers,
        ".hdf5": _read_keras_layers,
    }
    weights: dict[str, Tensor] = {}
    with translate_read_errors(path, _EXPECTED_CONTENT):
        if read_layers := readers.get(path.suffix.lower()):
            for name, weight, bias in read_layers(path):
                weights |= {f"{name}.weight": weight, f"{name}.bias": bias.flatten()}
        else:
            state = read_state_dict(path, _EXPECTED_CONTENT)
            weights = {_rename_pytorch_key(key): tensor for key, tensor in state.items()}
    # MatConvNet and timm store a fully connected layer as a convolution.
    return {
        key: tensor.flatten(1) if tensor.ndim > 2 and key.endswith(_HIDDEN_WEIGHT_KEYS) else tensor
        for key, tensor in weights.items()
    }


def _rename_pytorch_key(key: str) -> str:
    """Return `key` with the layer's name in `VGG`, if it has torchvision's or timm's name."""
    *module_names, tensor_name = remove_wrapper_names(key).split(".")
    if name := _PYTORCH_LAYER_NAMES.get(".".join(module_names[-2:])):
        return ".".join([*module_names[:-2], name, tensor_name])
    return key


def _read_matconvnet_layers(path: Path) -> LayerWeightsIterator:
    """Yield the name, the weight in PyTorch's axis order, and the bias of each layer in the file.

    MatConvNet stores even a fully connected layer as a (height, width, in, out) convolution kernel.
    """
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        content = loadmat(path, struct_as_record=False)
    except MatReadError as error:
        raise ValueError from error
    layers = content["net"].item().layers if "net" in content else content["layers"]
    for layer in (cell.item() for cell in layers.flat):
        if layer.type.item() == "conv":
            kernel, bias = map(torch.from_numpy, layer.weights.flat)
            yield layer.name.item(), kernel.permute(3, 2, 0, 1), bias


def _read_keras_layers(path: Path) -> LayerWeightsIterator:
    """Yield the name, the weight in PyTorch's axis order, and the bias of each layer in the file.

    The Keras weights are converted from (height, width, in, out) kernels, BGR images, and an fc6
    input that is flattened with the channels last.
    """
    h5py = import_extra("h5py", "keras")
    with h5py.File(path, "r") as file:
        groups = file.get("model_weights", file)
        channels = 0
        for name in sorted(groups):  # This is the order in which VGG's layers run.
            # Keras versions name and nest the two arrays differently; their rank identifies them.
            keys: list[str] = []
            if isinstance(groups[name], h5py.Group):
                groups[name].visit(keys.append)
            nodes = [groups[name][key] for key in keys]
            arrays = [np.asarray(node) for node in nodes if isinstance(node, h5py.Dataset)]
            if not arrays:
                continue
            if name not in _LAYER_NAMES:  # Its layout is unknown; only its name is reported.
                yield name, torch.empty(0), torch.empty(0)
                continue
            bias, kernel = map(torch.from_numpy, sorted(arrays, key=np.ndim))
            if name == "fc6":
                side = round((len(kernel) / max(channels, 1)) ** 0.5)
                kernel = kernel.reshape(side, side, channels, -1)
            weight = kernel.permute(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T
            yield name, weight.flip(1) if name == "conv1_1" else weight, bias
            channels = len(bias)
