import math

import pytest
import torch
from pytorch_metric_learning.losses import ArcFaceLoss, CosFaceLoss, TripletMarginLoss
from pytorch_metric_learning.miners import BatchHardMiner, TripletMarginMiner
from torch.nn import functional as F

from faceprobe import RBFClassifier, RBFHead, UserError
from faceprobe.models.heads.base import SoftmaxHead
from faceprobe.models.heads.margin import AdaFaceHead, ArcFaceHead, CosFaceHead
from faceprobe.models.heads.triplet import TripletHead


def make_features():
    torch.manual_seed(0)
    labels = torch.arange(30) % 5
    return 40 * (torch.randn(5, 16)[labels] + 0.5 * torch.randn(30, 16)), labels


@pytest.mark.parametrize("centres", ["all", "class_means", "kmeans"])
@pytest.mark.parametrize("spread", ["variance", "loo", "per_dimension"])
def test_rbf_head_matches_the_classifier_on_normalized_features(centres, spread):
    x, y = make_features()
    head, restored = (RBFHead(16, 5, spread, centres) for _ in range(2))
    head.fit(x, y)
    restored.load_state_dict(head.state_dict())
    normalized = F.normalize(x.double()).numpy()
    classifier = RBFClassifier(spread, centres).fit(normalized, y.numpy())
    expected = 10 * classifier.decision_function(normalized)
    with torch.autocast("cpu", torch.bfloat16):
        assert restored(x).numpy() == pytest.approx(expected, abs=1e-4)


def test_an_unfitted_rbf_head_raises_an_error():
    with pytest.raises(UserError, match="Call fit"):
        RBFHead(16, 5)(make_features()[0])


def test_arcface_loss_matches_pytorch_metric_learning():
    x, y = make_features()
    head, reference = ArcFaceHead(16, 5, margin=0.4, scale=20), ArcFaceLoss(5, 16, 0.4, 20)
    reference.weight.data = head.centres.data.clone()
    torch.testing.assert_close(head.loss(head(x), y), reference(x, y), rtol=1e-4, atol=0)
    head.fit(x, y)
    assert torch.equal(head(x).argmax(1), y)


def test_cosface_loss_matches_pytorch_metric_learning():
    x, y = make_features()
    head, reference = CosFaceHead(16, 5), CosFaceLoss(5, 16, margin=0.4, scale=64)
    reference.weight.data = head.centres.data.clone()
    torch.testing.assert_close(head.training_loss(x, y), reference(x, y), rtol=1e-4, atol=0)


def test_adaface_loss_matches_a_reference_loop():
    (x, y), head = make_features(), AdaFaceHead(16, 5)
    norms, mean, deviation = x.norm(dim=1), 20.0, 100.0
    for _ in range(200):  # The running statistics need many steps to affect the loss.
        mean, deviation = 0.99 * mean + 0.01 * norms.mean(), 0.99 * deviation + 0.01 * norms.std()
        loss = head.training_loss(x, y)
    total = 0
    for vector, label in zip(x, y, strict=True):
        quality = max(-1, min(1, 0.333 * (vector.norm() - mean).item() / deviation.item()))
        logits = [F.cosine_similarity(vector, center, 0).item() for center in head.centres]
        logits[label] = math.cos(math.acos(logits[label]) - 0.4 * quality) - 0.4 * (1 + quality)
        total += math.log(sum(math.exp(64 * z) for z in logits)) - 64 * logits[label]
    assert loss.item() == pytest.approx(total / len(x), rel=1e-4)


def test_label_smoothing_spreads_the_target_over_all_classes():
    (x, y), head = make_features(), SoftmaxHead(16, 5, label_smoothing=0.1)
    targets = 0.9 * F.one_hot(y) + 0.1 / 5
    expected = -(targets * head(x).log_softmax(1)).sum(1).mean()
    torch.testing.assert_close(head.training_loss(x, y), expected)


@pytest.mark.parametrize("mining", ["semihard", "hard", "all"])
def test_triplet_loss_and_its_gradient_match_pytorch_metric_learning(mining):
    torch.manual_seed(0)
    x, y = torch.randn(31, 16, requires_grad=True), torch.tensor([*range(5)] * 6 + [5])
    miner = BatchHardMiner() if mining == "hard" else TripletMarginMiner(0.2, mining)
    actual = TripletHead(16, 6, mining=mining).training_loss(x, y)
    expected = TripletMarginLoss(0.2)(x, y, miner(x, y))
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4) != 0
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in (actual, expected)))
