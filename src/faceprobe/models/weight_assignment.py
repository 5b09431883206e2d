"""Loads a file's tensors into a network strictly: none may be missing, and none may be left over.

The only tensors that a file may have beyond the network's are those of a classifier.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor, nn

from faceprobe.errors import require

# The attributes in which `DistributedDataParallel` and `torch.compile` keep the wrapped module.
_WRAPPER_NAMES = ("module", "_orig_mod")
# The names that torchvision, timm and face recognition code give to a classification layer.
_CLASSIFIER_NAMES = (
    *("classifier", "fc", "fc8", "head", "heads", "head_dist", "last_linear", "logits"),
    *("AuxLogits", "aux1", "aux2", "parallel_fc"),
)
_BATCH_COUNTER_NAME = "num_batches_tracked"
_allows_unused_tensors = ContextVar("allows_unused_tensors", default=False)


@contextmanager
def allow_unused_tensors(is_allowed: bool) -> Iterator[None]:
    """If `is_allowed`, let `assign_weights` ignore left-over tensors inside the `with` block.

    A saved model pins its weights file by hash, so it must open with that file as it is.
    """
    with _allows_unused_tensors.set(is_allowed):
        yield


def are_unused_tensors_allowed() -> bool:
    """Return whether the caller runs inside `allow_unused_tensors(True)`."""
    return _allows_unused_tensors.get()


def remove_wrapper_names(key: str) -> str:
    """Return the state dict `key` without the components that wrappers such as DDP insert."""
    *module_names, tensor_name = key.split(".")
    return ".".join([*(name for name in module_names if name not in _WRAPPER_NAMES), tensor_name])


def assign_weights(
    network: nn.Module,
    weights: Mapping[str, Tensor],
    path: Path,
    stored_names: Mapping[str, str] | None = None,
    classifier_names: Iterable[str] = (),
) -> None:
    """Load `weights` into `network`, or raise a `UserError` that names the tensors that differ.

    The keys may have a common prefix, such as `model.`, and the components that wrappers insert.
    Batch norm's step counters may be absent. Each tensor is cast to the network's dtype.

    Args:
        network: The module to load into, which may be on the meta device.
        weights: The tensors of a file, by key.
        path: The file that `weights` came from, for error messages.
        stored_names: The name that the file uses for each module of `network`, where it differs.
        classifier_names: The file's classifier modules, if their names are not the usual ones.
    """
    mismatch = f"The weights file {path} does not match the backbone"
    targets = network.state_dict()
    buffer_keys = (key for key, _ in network.named_buffers(remove_duplicate=False))
    renamed_keys = {key: _rename(key, stored_names or {}) for key in (*targets, *buffer_keys)}
    prefix, stored_keys = _match_keys(renamed_keys, weights)

    state, missing_keys = {}, []
    for key, target in targets.items():
        if stored_key := stored_keys.get(key):
            tensor = weights[stored_key]
            require(
                tensor.shape == target.shape,
                f"{mismatch}: the shape of the tensor {stored_key} should be "
                f"{tuple(target.shape)}, but is {tuple(tensor.shape)}.",
            )
            state[key] = tensor.to(target.dtype).contiguous()
        elif key.endswith(_BATCH_COUNTER_NAME):
            state[key] = torch.zeros_like(target, device="cpu")
        else:
            missing_keys.append(prefix + renamed_keys[key])
    require(not missing_keys, f"{mismatch}: it lacks {_format_keys(missing_keys, len(targets))}.")

    used_keys = set(stored_keys.values())
    names = (*_CLASSIFIER_NAMES, *classifier_names)
    unused_keys = _list_unused_keys(weights, used_keys, prefix, names)
    require(
        not unused_keys or are_unused_tensors_allowed(),
        f"{mismatch}, which has no use for {_format_keys(unused_keys, len(weights))}. Select the "
        "architecture that the file was saved from, or remove those tensors from the file.",
    )
    # Assigning is needed only on the meta device. Copying keeps tied parameters tied.
    network.load_state_dict(state, assign=any(target.is_meta for target in targets.values()))


def _rename(key: str, stored_names: Mapping[str, str]) -> str:
    module_name, _, tensor_name = key.rpartition(".")
    return f"{stored_names[module_name]}.{tensor_name}" if module_name in stored_names else key


def _match_keys(
    expected_keys: Mapping[str, str], stored_keys: Collection[str]
) -> tuple[str, dict[str, str]]:
    """Find the prefix under which the file has the most of the expected tensors.

    Args:
        expected_keys: For each key of the network, its key in the file, without any prefix.
        stored_keys: The keys of the file.

    Returns:
        The prefix, and the file's key for each key of the network that it has.
    """
    if all(key in stored_keys for key in expected_keys.values()):
        return "", dict(expected_keys)
    suffixes = {key: remove_wrapper_names(expected) for key, expected in expected_keys.items()}
    suffix_set = set(suffixes.values())
    stored_by_unwrapped_key = {remove_wrapper_names(key): key for key in stored_keys}
    match_counts = Counter({"": 0})
    for key in stored_by_unwrapped_key:
        offsets = [0, *(index + 1 for index, character in enumerate(key) if character == ".")]
        match_counts.update(key[:offset] for offset in offsets if key[offset:] in suffix_set)
    ((prefix, _),) = match_counts.most_common(1)
    matches = {
        key: stored_by_unwrapped_key.get(prefix + suffix) for key, suffix in suffixes.items()
    }
    return prefix, {key: stored_key for key, stored_key in matches.items() if stored_key}


def _list_unused_keys(
    stored_keys: Iterable[str], used_keys: set[str], prefix: str, classifier_names: Iterable[str]
) -> list[str]:
    """Return the `stored_keys` that are not used, and belong to no classifier or step counter.

    A classifier lies beside the network or directly in it, and none of its layer's tensors is used.
    """
    used_modules = {key.rpartition(".")[0] for key in used_keys}
    parents = prefix.split(".")[:-1]
    scopes = ["".join(f"{name}." for name in parents[:end]) for end in range(len(parents) + 1)]
    classifiers = tuple(f"{scope}{name}." for name in classifier_names for scope in scopes)

    def is_classifier(key: str) -> bool:
        module_name = key.rpartition(".")[0]
        return remove_wrapper_names(key).startswith(classifiers) and module_name not in used_modules

    return [
        key
        for key in stored_keys
        if not (key in used_keys or key.endswith(_BATCH_COUNTER_NAME) or is_classifier(key))
    ]


def _format_keys(keys: list[str], total_count: int) -> str:
    ellipsis = ", ..." if len(keys) > 3 else ""
    return f"{len(keys)} of {total_count} tensors ({', '.join(keys[:3])}{ellipsis})"
