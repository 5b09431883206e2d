"""A backbone that runs a face embedding model from an ONNX file, and cannot be trained."""

import json
from collections.abc import Iterator, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64

from faceprobe.data.onnx_sessions import open_session
from faceprobe.errors import CorruptFileError, UserError, require, require_choice
from faceprobe.models.backbones.base import Backbone
from faceprobe.models.backbones.preprocessing import CHANNEL_ORDERS

METADATA_KEY = "faceprobe"  # The metadata key and the producer name of an exported file.
FORMAT_VERSION = 2
_INPUT_DTYPES = {"tensor(uint8)": np.uint8, "tensor(float16)": np.float16}


def _open_model_session(path: Path) -> Any:
    try:
        return open_session(str(path), torch.get_num_threads())
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        raise UserError(f"{path} is damaged, or is not an ONNX model.") from error


def read_model(path: Path) -> Any:
    """Return the ONNX `ModelProto` at `path`, without the tensors that other files store."""
    import onnx

    try:
        return onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the weights {path}: {error.strerror}.") from error
    except Exception as error:  # Protobuf's exceptions have no narrower base class.
        raise UserError(f"{path} is damaged, or is not an ONNX model.") from error


def get_input_dtype(input_spec: Any) -> type:
    """Return the NumPy dtype for `input_spec`, an input of an ONNX Runtime session."""
    return _INPUT_DTYPES.get(input_spec.type, np.float32)


def compute_model_checksum(model: Any, metadata: dict[str, Any]) -> str:
    """Return a checksum of the weights and graph nodes of the ONNX `model`, and of `metadata`."""
    hasher = xxh3_64(json.dumps(metadata, sort_keys=True).encode())
    for message in (*model.graph.initializer, *model.graph.node):
        hasher.update(message.SerializeToString())
    return hasher.hexdigest()


def _read_export_metadata(model: Any, path: Path) -> dict[str, Any]:
    """Return the metadata that `faceprobe export` stored in the ONNX `model`, or {} if it has none.

    Raises `CorruptFileError` for `path` if the metadata is invalid or the checksum does not match.
    The checksum is ignored if another tool, such as a quantizer, has rewritten the model.
    """
    text = {entry.key: entry.value for entry in model.metadata_props}.get(METADATA_KEY)
    # A tool that optimizes or quantizes a model replaces its producer name.
    is_unmodified_export = model.producer_name == METADATA_KEY
    if text is None and not is_unmodified_export:
        return {}
    try:
        metadata = json.loads(text or "")
        version, checksum = metadata["format_version"], metadata.pop("checksum", None)
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptFileError(path) from error
    require(
        version <= FORMAT_VERSION,
        f"{path} was exported by a newer faceprobe: its format version is {version}, and this "
        f"installation reads up to {FORMAT_VERSION}. Upgrade faceprobe to read it.",
    )
    if is_unmodified_export and checksum != compute_model_checksum(model, metadata):
        raise CorruptFileError(path)
    return metadata


def _has_input_normalization(model: Any) -> bool:
    """Return whether the graph of the ONNX `model` appears to normalize its own input pixels.

    As in InsightFace, this looks for a subtraction and a scaling among the first eight nodes. The
    heuristic is correct for SFace and for models converted from MXNet.
    """
    op_types = {node.op_type for node in model.graph.node[:8]}
    return "Sub" in op_types and bool(op_types & {"Mul", "Div"}) and "ReduceMean" not in op_types


def _iter_tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _iter_tensors(subgraph)


class _SessionModule(nn.Module):
    """Runs an ONNX Runtime session to map (B, 3, H, W) images to (B, D) float32 embeddings."""

    def __init__(self, session: Any, channels_last: bool) -> None:
        super().__init__()
        self.session, self.channels_last = session, channels_last

    def forward(self, x: Tensor) -> Tensor:
        input_spec = self.session.get_inputs()[0]
        images = x.permute(0, 2, 3, 1) if self.channels_last else x
        array: np.ndarray = np.ascontiguousarray(images.cpu().numpy(), get_input_dtype(input_spec))
        # For a graph with a fixed batch size, the last batch is padded with repeated images.
        batch_size = input_spec.shape[0] if isinstance(input_spec.shape[0], int) else len(array)
        batches = np.resize(array, (ceil(len(array) / batch_size), batch_size, *array.shape[1:]))
        outputs = [self.session.run(None, {input_spec.name: batch})[0] for batch in batches]
        features = np.concatenate(outputs)[: len(array)]
        return torch.from_numpy(features).float().flatten(1).to(x.device)


class OnnxBackbone(Backbone):
    """A backbone that runs an ONNX model, which maps a batch of square color images to embeddings.

    As in InsightFace, the model receives pixel values from 0 to 255 if its graph normalizes them or
    its input is uint8. Otherwise, it receives values from -1 to 1. Also as in InsightFace, the
    embedding of the flipped image is added, unless the file is from `faceprobe export`, whose graph
    is already complete.

    Args:
        weights: The ONNX file.
        mean: The value to subtract from each pixel (0 to 255). None selects the range described
            above. Ignored if the model's input is uint8.
        deviation: The value to divide each pixel by after the subtraction. None selects the range
            described above. Ignored if the model's input is uint8.
        channels: The model's channel order, `rgb` or `bgr`.
        size: The height and width of the input in pixels. Ignored if the graph has a fixed size.
    """

    licence = "the file's own"

    def __init__(
        self,
        weights: Path,
        mean: float | Sequence[float] | None = None,
        deviation: float | Sequence[float] | None = None,
        channels: str = "rgb",
        size: int = 112,
    ) -> None:
        require_choice("backbone.channels", channels, CHANNEL_ORDERS)
        self.path = weights
        model = read_model(weights)
        self.export_metadata = _read_export_metadata(model, weights)
        session = _open_model_session(weights)
        input_specs = session.get_inputs()
        shape = input_specs[0].shape if len(input_specs) == 1 else []
        require(
            len(shape) == 4 and 3 in (shape[1], shape[3]),
            f"The ONNX model {weights} must have exactly one input, of shape (N, 3, H, W) or (N, "
            f"H, W, 3), but its input shapes are {[spec.shape for spec in input_specs]}.",
        )
        channels_last = shape[1] != 3
        height, width = shape[1:3] if channels_last else shape[2:]
        has_fixed_size = isinstance(height, int)
        require(
            not has_fixed_size or height == width,
            f"The ONNX model {weights} takes images of {height} x {width} pixels, but only square "
            "images are supported.",
        )
        self.size = height if has_fixed_size else size
        is_uint8 = input_specs[0].type == "tensor(uint8)"
        takes_raw_pixels = is_uint8 or _has_input_normalization(model)
        default_mean, default_deviation = (0.0, 1.0) if takes_raw_pixels else (127.5, 127.5)
        self.mean = default_mean if is_uint8 or mean is None else mean
        self.deviation = default_deviation if is_uint8 or deviation is None else deviation
        self.aligned = self.export_metadata.get("aligned", True)
        self.mirrored = not self.export_metadata
        self.channel_order = "bgr" if channels == "bgr" else None
        super().__init__({"output": _SessionModule(session, channels_last)})

    @classmethod
    def list_weight_files(cls, weights: Path) -> list[Path]:
        """Return the ONNX file `weights`, followed by any separate files that store its tensors."""
        external_files = {
            weights.parent / entry.value
            for tensor in _iter_tensors(read_model(weights).graph)
            for entry in tensor.external_data
            if entry.key == "location"
        }
        return [weights, *sorted(external_files)]

    @classmethod
    def fetch_default_weights(cls, model_dir: Path) -> Path:
        """Raise `UserError`, because there is no default ONNX model."""
        raise UserError(
            "backbone=onnx has no default model. Add backbone.weights=FILE.onnx to the command."
        )
