"""A callback that reports validation scores for each data set of a union."""

from pytorch_lightning import LightningModule, Trainer

from faceprobe.data.union import UnionDataset
from faceprobe.matching.groups import compute_group_mean
from faceprobe.training.callback_base import LowOverheadCallback
from faceprobe.training.lightning_internals import log_scalars
from faceprobe.training.module import FaceModule
from faceprobe.training.progress import is_partial_validation
from faceprobe.training.retrieval_callback import RetrievalCallback


class MemberScoresCallback(LowOverheadCallback):
    """Logs `MEMBER/val_error` and `MEMBER/map`, the means over each member's validation images.

    An image is still classified among, and retrieves from, the identities of the whole union.

    Args:
        union: The data set that is trained on.
        retrieval: The callback that scores each query. It must precede this one.
    """

    def __init__(self, union: UnionDataset, retrieval: RetrievalCallback) -> None:
        self._union, self._retrieval = union, retrieval

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FaceModule)
        if is_partial_validation(trainer):
            return
        pl_module.collect_validation_outcomes()
        groups = self._union.similarity_groups
        outcomes = {
            "val_error": pl_module.validation_outcomes,
            "map": self._retrieval.per_query.get(""),
        }
        for metric, columns in outcomes.items():
            if not columns:
                continue
            indices, values = columns["row"].numpy(), columns[metric].numpy()
            for name, bounds in self._union.index_ranges.items():
                is_inside = (indices >= bounds.start) & (indices < bounds.stop)
                if is_inside.any():
                    mean = compute_group_mean(groups, indices[is_inside], values[is_inside])
                    log_scalars(trainer, {f"{name}/{metric}": mean})
