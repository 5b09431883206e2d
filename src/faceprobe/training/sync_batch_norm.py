"""The Lightning plugin behind `trainer.sync_batchnorm=true`, which preserves what a layer computes.

PyTorch's converter replaces any subclass of batch normalization with a plain `SyncBatchNorm`. That
removes whatever the subclass adds, such as the activation in timm's `BatchNormAct2d`.
"""

from pytorch_lightning.plugins import TorchSyncBatchNorm
from torch import nn

from faceprobe.errors import import_extra, require
from faceprobe.torch_internals import BatchNorm

_TORCH_FORWARDS = BatchNorm.forward, nn.SyncBatchNorm.forward
_TIMM_FORWARD = "timm.layers.norm_act", "BatchNormAct2d.forward"


class SyncBatchNormPlugin(TorchSyncBatchNorm):
    """Synchronizes the batch normalization layers of `model`, including those of timm.

    Raises `UserError` if `model` has another layer that overrides batch normalization's `forward`.
    """

    def __init__(self, model: nn.Module) -> None:
        self.has_timm_layers = False
        for name, module in model.named_modules():
            forward = type(module).forward
            if isinstance(module, BatchNorm) and forward not in _TORCH_FORWARDS:
                require(
                    (forward.__module__, forward.__qualname__) == _TIMM_FORWARD,
                    f"trainer.sync_batchnorm=true would replace {name}, a {type(module).__name__}, "
                    "with a layer that lacks its own forward method. Remove the setting, or make "
                    "the batch normalization a child of that module.",
                )
                self.has_timm_layers = True

    def apply(self, model: nn.Module) -> nn.Module:
        if self.has_timm_layers:
            return import_extra("timm.layers", "timm").convert_sync_batchnorm(model)
        return super().apply(model)

    def revert(self, model: nn.Module) -> nn.Module:
        # Lightning's would remove timm's activations. In evaluation mode, nothing is synchronized.
        return model
