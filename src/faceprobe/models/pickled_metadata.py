"""Inert placeholders for the objects that training scripts pickle beside their weights.

A script's arguments, a callback or a NumPy score would make a restricted unpickler reject the whole
file. They are unpickled as placeholders, so none of their code is imported or called.
"""

from collections import OrderedDict
from typing import Any


class _Placeholder:
    """Accepts and discards any constructor arguments and pickled state."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_OBJECT_NAMES = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    *("pathlib.PosixPath", "pathlib.WindowsPath"),
    *("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
    "pytorch_lightning.callbacks.early_stopping.EarlyStopping",
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
)
_MAPPING_NAMES = (
    "easydict.EasyDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.fabric.utilities.data.AttributeDict",
)
# The class to unpickle instead of each global, by the global's qualified name.
METADATA_PLACEHOLDERS: dict[str, type] = {
    **dict.fromkeys(_OBJECT_NAMES, _Placeholder),
    **dict.fromkeys(_MAPPING_NAMES, OrderedDict),
}
