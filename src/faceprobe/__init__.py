"""Face retrieval and recognition. Exported names are imported lazily, on first access."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from faceprobe.commands.api import load as load
    from faceprobe.commands.api import load_backbone as load_backbone
    from faceprobe.commands.api import run as run
    from faceprobe.errors import UserError as UserError
    from faceprobe.evaluation.protocol import EvaluationProtocol as EvaluationProtocol
    from faceprobe.gallery.gallery import Gallery as Gallery
    from faceprobe.matching.metrics_module import RetrievalMetrics as RetrievalMetrics
    from faceprobe.matching.rbf_classifier import RBFClassifier as RBFClassifier
    from faceprobe.matching.search import nearest as nearest
    from faceprobe.models.activations import ABReLU as ABReLU
    from faceprobe.models.backbones.base import Backbone as Backbone
    from faceprobe.models.backbones.sites import Site as Site
    from faceprobe.models.heads.base import Head as Head
    from faceprobe.models.heads.margin import MarginHead as MarginHead
    from faceprobe.models.heads.rbf import RBFHead as RBFHead
    from faceprobe.runs.metric_specs import CurveSpec as CurveSpec
    from faceprobe.runs.metric_specs import MetricSpec as MetricSpec
    from faceprobe.runs.metric_specs import ResultSpec as ResultSpec
    from faceprobe.training.module import FaceModule as FaceModule
    from faceprobe.training.retrieval_callback import RetrievalCallback as RetrievalCallback

_EXPORT_MODULES = {
    "ABReLU": "models.activations",
    "Backbone": "models.backbones.base",
    "EvaluationProtocol": "evaluation.protocol",
    "FaceModule": "training.module",
    "Gallery": "gallery.gallery",
    "Head": "models.heads.base",
    "CurveSpec": "runs.metric_specs",
    "MarginHead": "models.heads.margin",
    "MetricSpec": "runs.metric_specs",
    "RBFClassifier": "matching.rbf_classifier",
    "RBFHead": "models.heads.rbf",
    "ResultSpec": "runs.metric_specs",
    "RetrievalCallback": "training.retrieval_callback",
    "RetrievalMetrics": "matching.metrics_module",
    "Site": "models.backbones.sites",
    "UserError": "errors",
    "load": "commands.api",
    "load_backbone": "commands.api",
    "nearest": "matching.search",
    "run": "commands.api",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'faceprobe' has no attribute {name!r}")
    return getattr(import_module(f"faceprobe.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
