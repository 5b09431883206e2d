"""Marks the hashes of the models that faceprobe 0.2 ran incorrectly.

Their cached features and finished jobs are then not reused. All other models keep their hashes.
"""

from torch import nn

from faceprobe.models.backbones.base import Backbone


def list_revisions(backbone: Backbone) -> list[str]:
    """Return a label for each feature of `backbone` whose handling has changed its embeddings."""
    modules = backbone.modules()
    applies = {
        "seeded lazy layers": backbone.had_lazy_parameters,
        "write-back": bool(backbone.write_back_sites),
        "unfused transformer": any(isinstance(m, nn.TransformerEncoderLayer) for m in modules),
    }
    return [label for label, is_affected in applies.items() if is_affected]


def list_enclosing_parameters(backbone: Backbone, name: str) -> list[str]:
    """Return the paths of the parameters that the modules around the module `name` own directly.

    Freezing until `name` used to leave all of them trainable, such as a position embedding.
    """
    backbone.get_module(name)  # This raises for an unknown name.
    path = backbone.module_paths[name]
    keys = (key for key, _ in backbone.layers.named_parameters())
    return [key for key in keys if path.startswith(f"{key.rpartition('.')[0]}.")]
