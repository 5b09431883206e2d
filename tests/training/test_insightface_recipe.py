"""Compares `experiment=insightface` with a reference loop of arcface_torch's recipe."""

import io
from copy import deepcopy
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import yaml
from benchmarks.packing import write_set
from PIL import Image
from pytorch_lightning import Callback
from torch.nn import functional as F

from faceprobe.data.sources.synthetic import render_face
from faceprobe.models.heads.margin import ArcFaceHead
from tests.helpers import make_model_spec

RECIPE_ARGUMENTS = "train", "experiment=insightface", "activation=native", "dataset.root=packed"


class Recorder(Callback):
    """Records the model before and after training, and every training batch."""

    record: ClassVar = {}

    def on_train_start(self, trainer, module):
        self.record.update(batches=[], image_count=len(trainer.datamodule.split.train))
        self.record["initial"] = deepcopy(module.backbone), module.head.centres.detach().clone()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.record["batches"].append((batch[0].clone(), batch[1].clone()))

    def on_train_end(self, trainer, module):
        self.record["final"] = module.backbone, module.head.centres


def encode_face(identity, index):
    Image.fromarray(render_face(0, identity, index)).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def run_reference_loop(backbone, centers, batches):
    """Train in place, with the loss's gradient written out. Return the unclipped gradient norms."""
    parameters = [*backbone.parameters(), centers.requires_grad_()]
    velocities, norms = [torch.zeros_like(parameter) for parameter in parameters], []
    for step, (images, labels) in enumerate(batches):
        cosines = F.normalize(backbone(images)) @ F.normalize(centers).T
        is_target = F.one_hot(labels, len(centers)).bool()
        logits = 64 * torch.where(is_target, (cosines.acos() + 0.5).cos(), cosines).detach()
        cosine_gradient = 64 * (logits.softmax(1) - is_target.float()) / len(labels)
        *gradients, center_gradient = torch.autograd.grad(cosines, parameters, cosine_gradient)
        norms.append(sum(gradient.square().sum() for gradient in gradients).sqrt().item())
        gradients = [*(item * min(1, 5 / norms[-1]) for item in gradients), center_gradient]
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            velocity.copy_(0.9 * velocity + gradient + 5e-4 * parameter.data)
            parameter.data -= 0.02 * (1 - step / len(batches)) * velocity
    return norms


@pytest.mark.slow
def test_the_recipe_takes_the_steps_of_a_reference_loop(run_cli):
    samples = [(index // 4, encode_face(index // 4, index)) for index in range(24)]
    write_set(Path("packed"), samples, len(samples), 6)
    run_cli(
        *RECIPE_ARGUMENTS,
        *("backbone=vgg_mini", "~backbone.depth", "~backbone.float32_fc", "dropout=false"),
        *("batch_size=9", "trainer.max_epochs=2", "trainer.precision=32-true", "logger=csv"),
        f"callbacks.recorder._target_={__name__}.Recorder",
    )
    record = Recorder.record
    (backbone, centers), batches = record["initial"], record["batches"]
    assert record["image_count"] in range(19, 25)
    assert [len(labels) for _, labels in batches] == [9] * 4
    assert centers.std().item() == pytest.approx(0.01, rel=0.1)

    def flatten_parameters(network):
        return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])

    initial = flatten_parameters(backbone)
    assert max(run_reference_loop(backbone, centers, batches)) > 5
    actual_backbone, actual_centers = record["final"]
    expected_change = flatten_parameters(backbone) - initial
    error = flatten_parameters(actual_backbone) - initial - expected_change
    assert error.norm() < 0.01 * expected_change.norm()
    assert (actual_centers - centers).norm() < 0.01 * centers.norm()


@pytest.mark.slow
def test_the_recipe_keeps_fc_in_float32_under_mixed_precision(run_cli):
    config = yaml.safe_load(run_cli(*RECIPE_ARGUMENTS, "backbone.depth=18", "--cfg", "job").out)
    feature_map = torch.randn(2, 512, 7, 7, generator=torch.manual_seed(0)).bfloat16()
    for options, is_float32 in (
        ({"float32_fc": config["backbone"]["float32_fc"]}, True),
        ({}, False),
    ):
        last_layers = make_model_spec("iresnet", **options).build().layers[-3:]
        with torch.autocast("cpu", torch.bfloat16):
            actual = last_layers(feature_map).float()
        assert torch.equal(actual, last_layers(feature_map.float())) == is_float32


def test_class_means_have_the_norm_of_the_random_centers():
    torch.manual_seed(0)
    head = ArcFaceHead(512, 3, init_std=0.01)
    expected = head.centres.detach().norm(dim=1)
    head.fit(torch.randn(6, 512), torch.arange(6) % 3)
    torch.testing.assert_close(head.centres.detach().norm(dim=1), expected, rtol=0.1, atol=0)
