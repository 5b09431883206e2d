"""Seeded draws of a backbone, an activation, a head, frozen layers and a callback.

Each draw is refused by name, or trains a model that passes checks written here without the probes.
"""

import random
import re
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import faceprobe
from faceprobe import ABReLU, FaceModule, UserError
from faceprobe.models.activations import FReLU
from tests.helpers import SMALL_DATASET_OVERRIDES, load_run_checkpoint, read_epoch_metrics
from tests.models import networks

TIMM_OPTIONS = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_byobnet": {},
    "test_convnext": {},
    "test_nfnet": {},
    "test_mambaout": {},
    "test_vit": {"img_size": 32, "drop_path_rate": 0.2},
    "mobilenetv2_050": {},
    "efficientvit_b0": {},
    "edgenext_xx_small": {},
    "swinv2_tiny_window8_256": {"img_size": 64, "embed_dim": 12, "depths": "[1,2,1,1]"},
    "cait_xxs24_224": {"img_size": 32, "depth": 2, "embed_dim": 32},
}
CUSTOM_NETWORKS = {
    "Transformer": [],
    "Transformer-sequence_first": ["backbone.batch_first=false"],
    "InPlaceResidual": [],
    "build_gated_with_neck": [],
    "build_lazy_sequence": [],
    "Squeezing": [],
    "MostlyFunctional": [],
}
BACKBONES = {
    "vgg_mini": ["backbone=vgg_mini"],
    "mobilefacenet": ["backbone=mobilefacenet"],
    **{
        key: [f"backbone._target_={networks.__name__}.{key.partition('-')[0]}", *overrides]
        for key, overrides in CUSTOM_NETWORKS.items()
    },
    **{
        name: [
            *("backbone=timm", f"backbone.model={name}", "backbone.pretrained=false"),
            f"backbone.preprocessing.size={options.get('img_size', 32)}",
            *(f"backbone.{key}={value}" for key, value in options.items()),
        ]
        for name, options in TIMM_OPTIONS.items()
    },
}
ACTIVATION_TYPES = {
    "activation=native": None,
    "activation=relu": nn.ReLU,
    "activation=ab_relu": ABReLU,
    "activation=leaky_relu": nn.LeakyReLU,
    "activation=frelu": FReLU,
    "activation._target_=torch.nn.PReLU": nn.PReLU,
}
HEADS = "softmax", "arcface", "cosface", "adaface", "rbf"
LIGHTNING_CALLBACK = "callbacks.averaging._target_=pytorch_lightning.callbacks"
CALLBACKS = (
    [],
    ["callbacks=ema", "callbacks.ema.decay=0.8"],
    [f"{LIGHTNING_CALLBACK}.EMAWeightAveraging", "callbacks.averaging.decay=0.8"],
    [
        f"{LIGHTNING_CALLBACK}.StochasticWeightAveraging",
        *("callbacks.averaging.swa_lrs=0.001", "callbacks.averaging.swa_epoch_start=1"),
        "callbacks.averaging.device=cpu",
    ],
)
# The only acceptable refusals, by the backbone for which each can be correct.
REFUSALS = {
    "Transformer-sequence_first": r"other images in its batch.*'encoder\.layers\.\d\.activation'",
    "MostlyFunctional": r"activation=\S+ cannot replace the backbone's main activations",
}


def iter_draws():
    """Yield two seeds for a small backbone, and one for a full-size or timm backbone."""
    for name in BACKBONES:
        marks = [pytest.mark.slow] if name in (*TIMM_OPTIONS, "mobilefacenet") else []
        if name in TIMM_OPTIONS:
            marks.append(pytest.mark.skipif(not find_spec("timm"), reason="needs timm"))
        for seed in range(1 if marks else 2):
            library = "timm-" if name in TIMM_OPTIONS else ""  # CI selects these by keyword.
            yield pytest.param(name, seed, marks=marks, id=f"{library}{name}-{seed}")


def record_called_modules(backbone, module_type, images, monkeypatch):
    """Return the modules of `module_type` that run. A hook would disable fused kernels."""
    called, forward = set(), module_type.forward
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(module_type, "forward", lambda self, x: called.add(self) or forward(self, x))
        backbone(images)
    return called


@pytest.mark.usefixtures("run_cli")  # It sets the working directory and restores sys.path.
@pytest.mark.parametrize(("name", "seed"), list(iter_draws()))
def test_a_draw_is_refused_by_name_or_trains_the_model_that_it_records(
    name, seed, monkeypatch, request
):
    if name == "mobilefacenet":
        request.getfixturevalue("shared_directory")  # It has the pretrained weights.
    generator = random.Random(f"{name} {seed}")
    overrides = [*BACKBONES[name], f"seed={seed}"]
    initial = faceprobe.load_backbone("vgg_mini", overrides)
    activation, head = generator.choice(list(ACTIVATION_TYPES)), generator.choice(HEADS)
    # Freezing ends before the last activation, which leaves something to replace.
    order = initial.execution_order[: initial.execution_order.index(initial.sites[-1])]
    inner_names = [f"{site}.activation" for site in initial.sites]
    names = [key for key in order[1:] if all(initial.output_shapes[key]) and key not in inner_names]
    last_frozen = generator.choice([None, *generator.choices(names, k=2)])
    dataset = [*SMALL_DATASET_OVERRIDES, "crop=none", "logger=csv"]
    if name == "mobilefacenet":  # Training all of it would take many seconds.
        last_frozen = "block14"
        dataset[1:3] = "dataset.synthetic.people=3", "dataset.synthetic.images_per_person=4"
    # Lightning's averaging is refused with a fitted head, and its SWA with frozen batch norm.
    can_use_swa = not (last_frozen and initial.batch_norms)
    callback = generator.choice(CALLBACKS[: 2 if head == "rbf" else 4 if can_use_swa else 3])
    overrides += [activation, f"head={head}", *callback]
    overrides += [f"backbone.freeze_until={last_frozen or 'null'}", "name=a"]
    schedule = "optimizer=adamw", "optimizer.lr=0.001", "trainer.max_epochs=2", "batch_size=8"
    print(*overrides)  # Pytest shows the draw if it fails.
    try:
        faceprobe.run("train", [*dataset, *overrides, *schedule, "trainer.precision=32"])
    except UserError as error:
        if name in REFUSALS and re.search(REFUSALS[name], str(error)):
            return
        raise

    module = FaceModule.load_from_checkpoint("outputs/a")
    backbone, size = module.backbone, module.backbone.size
    images = torch.randint(256, (3, size, size, 3), generator=torch.manual_seed(seed)).byte()
    with torch.no_grad():
        alone = torch.cat([module.embeddings(image[None]) for image in images])
        torch.testing.assert_close(alone, module.embeddings(images), atol=1e-3, rtol=0)
        if last_frozen:
            stages = backbone.list_stages(last_frozen)
            actual, expected = (item.run_stages(images, stages) for item in (backbone, initial))
            assert (actual - expected).norm() <= 1e-5 * expected.norm()  # An average rounds.
        assert not torch.allclose(backbone(images), initial(images))

    sites = list(load_run_checkpoint("a")["faceprobe"]["model"]["activations"])
    activation_type = ACTIVATION_TYPES[activation]
    assert bool(sites) == bool(activation_type)
    for is_training in (False, True) if activation_type else ():
        backbone.train(is_training)
        called = record_called_modules(backbone, activation_type, images, monkeypatch)
        assert all(called & set(backbone.get_module(site).modules()) for site in sites)

    result = faceprobe.run("retrieve", [*dataset, "checkpoint=outputs/a"])
    scores = result.results.set_index("metric").value
    assert scores["map"] == pytest.approx(read_epoch_metrics("a")["map"].iloc[-1], abs=1e-2)
