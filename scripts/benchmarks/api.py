"""Times each computation of the Python API on vectors, against a baseline without faceprobe.

A `_prepare_*` function takes a sample count, and returns faceprobe's call and the baseline's.
All heavy imports are local, so that the first call in a new process includes their cost.
"""

from functools import partial
from typing import Any

from benchmarks.harness import Call, print_header, print_row, run_isolated, time_first_and_warm

SAMPLE_COUNTS = (400, 4000)
FEATURE_COUNT = 512
IMAGES_PER_IDENTITY = 10
HEAD_BATCH_SIZE = 128


def _generate_features(sample_count: int) -> tuple[Any, Any]:
    """Return (N, D) float32 features that cluster by identity, and their (N,) labels."""
    import torch

    torch.manual_seed(0)
    labels = torch.arange(sample_count) // IMAGES_PER_IDENTITY
    shape = sample_count, FEATURE_COUNT
    return torch.randn(shape) + 0.3 * torch.randn(shape)[labels], labels


def _compute_baseline_map(features: Any, labels: Any) -> object:
    import torch

    normalized = torch.nn.functional.normalize(features)
    ranking = (normalized @ normalized.T).argsort(descending=True)[:, 1:]
    is_relevant = labels[ranking] == labels[:, None]
    precisions = is_relevant.cumsum(1) / torch.arange(1, len(labels))
    return ((precisions * is_relevant).sum(1) / is_relevant.sum(1)).mean()


def _fit_baseline_rbf(inputs: Any, labels: Any, centers: Any) -> object:
    import numpy as np
    from sklearn.metrics.pairwise import rbf_kernel

    gamma = 1 / (44 * inputs.var(axis=0).sum())
    design = np.c_[np.ones(len(inputs)), rbf_kernel(inputs, centers, gamma)]
    return np.linalg.lstsq(design, np.eye(labels.max() + 1)[labels])[0]


def _prepare_ab_relu(sample_count: int) -> tuple[Call, Call]:
    import torch

    from benchmarks.baselines import ReferenceABReLU
    from faceprobe import ABReLU

    inputs = torch.randn(sample_count // 10, 64, 28, 28, requires_grad=True)
    output_gradient = torch.ones_like(inputs)

    def make_call(layer: torch.nn.Module) -> Call:
        return lambda: torch.autograd.grad(layer(inputs), inputs, output_gradient)

    return make_call(ABReLU(0.1)), make_call(ReferenceABReLU())


def _prepare_nearest(sample_count: int, is_self_search: bool = False) -> tuple[Call, Call]:
    from torch.nn.functional import normalize

    from faceprobe import nearest

    gallery, _ = _generate_features(sample_count)
    queries = gallery if is_self_search else gallery + gallery.flip(0, 1)

    def run_baseline() -> object:
        normalized = normalize(gallery)
        return ((normalized if is_self_search else normalize(queries)) @ normalized.T).topk(10)

    return lambda: nearest(queries, gallery, 10), run_baseline


def _prepare_retrieval_metrics(sample_count: int) -> tuple[Call, Call]:
    from faceprobe import RetrievalMetrics

    features, labels = _generate_features(sample_count)
    return (
        lambda: RetrievalMetrics()(features, labels),
        lambda: _compute_baseline_map(features, labels),
    )


def _prepare_retrieval_callback(sample_count: int) -> tuple[Call, Call]:
    import logging
    import warnings

    from pytorch_lightning import LightningModule, Trainer

    from faceprobe import RetrievalCallback

    class PassThroughModule(LightningModule):
        def validation_step(self, batch: Any, batch_idx: int) -> Any:
            return {"features": batch[0], "labels": batch[1]}

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    features, labels = _generate_features(sample_count)
    batches = list(zip(features.split(64), labels.split(64), strict=True))

    def make_validation(*callbacks: Any) -> Call:
        trainer = Trainer(
            callbacks=list(callbacks), logger=False, enable_progress_bar=False, accelerator="cpu"
        )
        return lambda: trainer.validate(PassThroughModule(), iter(batches), verbose=False)

    validate = make_validation()
    return (
        make_validation(RetrievalCallback()),
        lambda: (validate(), _compute_baseline_map(features, labels)),
    )


def _prepare_rbf_classifier(sample_count: int) -> tuple[Call, Call]:
    from faceprobe import RBFClassifier

    features, labels = _generate_features(sample_count)
    inputs, targets = features[::2].double().numpy(), labels[::2].numpy()
    return (
        lambda: RBFClassifier().fit(inputs, targets),
        lambda: _fit_baseline_rbf(inputs, targets, centers=inputs),
    )


def _prepare_rbf_head(sample_count: int) -> tuple[Call, Call]:
    from faceprobe import RBFHead

    features, labels = _generate_features(sample_count)
    head = RBFHead(FEATURE_COUNT, sample_count // IMAGES_PER_IDENTITY)
    inputs = features.double().numpy()

    def run_baseline() -> object:
        class_means = inputs.reshape(-1, IMAGES_PER_IDENTITY, FEATURE_COUNT).mean(axis=1)
        return _fit_baseline_rbf(inputs, labels.numpy(), class_means)

    return lambda: head.fit(features, labels), run_baseline


def _prepare_margin_head(sample_count: int) -> tuple[Call, Call]:
    import torch
    from torch.nn import functional as F

    from faceprobe.models.heads.margin import ArcFaceHead

    head = ArcFaceHead(FEATURE_COUNT, sample_count)
    features = torch.randn(HEAD_BATCH_SIZE, FEATURE_COUNT, requires_grad=True)
    labels = torch.randint(sample_count, (HEAD_BATCH_SIZE,))

    def compute_baseline_loss() -> Any:
        cosines = F.normalize(features) @ F.normalize(head.centres).T
        targets = (cosines.gather(1, labels[:, None]).acos() + head.margin).cos()
        return F.cross_entropy(head.scale * cosines.scatter(1, labels[:, None], targets), labels)

    return (
        lambda: torch.autograd.grad(head.training_loss(features, labels), (features, head.centres)),
        lambda: torch.autograd.grad(compute_baseline_loss(), (features, head.centres)),
    )


# By row label: the function that prepares the two calls, and a description of the baseline.
CASES: dict[str, tuple[Any, str]] = {
    "`ABReLU`, forward and backward": (_prepare_ab_relu, "The formula"),
    "`nearest`, top 10 by cosine": (_prepare_nearest, "A matrix product and `topk`"),
    "`nearest`, queries = gallery": (partial(_prepare_nearest, is_self_search=True), "The same"),
    "`RetrievalMetrics`": (_prepare_retrieval_metrics, "mAP alone, by `argsort`"),
    "`RetrievalCallback`, one validation": (_prepare_retrieval_callback, "The same"),
    "`RBFClassifier.fit`, on half": (_prepare_rbf_classifier, "`rbf_kernel` and `lstsq`"),
    "`RBFHead.fit`": (_prepare_rbf_head, "The same"),
    "`MarginHead`, ArcFace loss and gradients": (_prepare_margin_head, "The formula"),
}


def main() -> None:
    """Print the cold and warm time of each call, at each of `SAMPLE_COUNTS`."""
    columns = [f"{count:,}, {state}" for count in SAMPLE_COUNTS for state in ("cold", "warm")]
    print_header("Call", *columns, "Alternative")
    for label, (prepare, baseline_description) in CASES.items():
        cells = []
        for sample_count in SAMPLE_COUNTS:
            cells += run_isolated(time_first_and_warm, prepare, sample_count)
        print_row(label, *cells, baseline_description)
