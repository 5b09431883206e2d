from unittest.mock import Mock

import numpy as np
import pytest
import torch

from faceprobe import UserError
from faceprobe.data.sources.synthetic import SyntheticConfig
from faceprobe.inference import extraction
from faceprobe.inference.descriptors import Descriptor
from faceprobe.inference.embedder import Embedder, InferenceConfig
from faceprobe.inference.extraction import extract_features
from faceprobe.inference.network import DescriptorNetwork
from faceprobe.models.components import ComponentSpec
from faceprobe.models.specs import ModelSpec
from faceprobe.storage.catalog import Catalog
from tests.helpers import load_test_dataset, make_model_spec

MINI_MODEL = make_model_spec()


def make_ab_relu(alpha):
    return lambda x: (x - alpha * x.mean()).clamp(min=0)


# Each built-in descriptor's last layer, and its replacement activations by site.
PAPER_DESCRIPTORS = {
    "35R": ("relu7", {}),
    "33R": ("relu6", {}),
    "30R": ("relu5_3", {}),
    **{f"35AR{alpha}": ("relu7", {"relu7": make_ab_relu(alpha or 1)}) for alpha in ("", 2, 5)},
    **{f"33AR{alpha}": ("relu6", {"relu6": make_ab_relu(alpha or 1)}) for alpha in ("", 2, 5)},
    "30AR": ("relu5_3", {"relu5_3": make_ab_relu(1)}),
    "33AR_35": ("relu7", {"relu6": make_ab_relu(1)}),
    "30AR_35": ("relu7", {"relu5_3": make_ab_relu(1)}),
    "33+35AR": ("relu7", {"relu6": make_ab_relu(1), "relu7": make_ab_relu(1)}),
    "35_sigmoid": ("relu7", {"relu7": lambda x: 1 / (1 + (-x).exp())}),
    "35_leaky_relu": ("relu7", {"relu7": lambda x: torch.where(x > 0, x, 0.01 * x).abs()}),
    "35_frelu": ("relu7", {"relu7": lambda x: x.clamp(min=0) + 0.2}),
    "all_AR": ("relu7", dict.fromkeys(MINI_MODEL.backbone.meta_backbone.sites, make_ab_relu(1))),
}


def load_descriptor(name):
    stored = {"name": name, "activations": {}} | Catalog().read_config("descriptor", name)
    return Descriptor.from_stored(stored, Catalog())


def load_images(size, count):
    faces = load_test_dataset()
    return np.stack([faces.load_input(7 * index, size) for index in range(count)])


@torch.no_grad()
def test_one_shared_pass_equals_a_pass_for_each_face_and_descriptor():
    backbone, batch, calls = MINI_MODEL.build(), torch.from_numpy(load_images(64, 5)), []
    network = DescriptorNetwork(backbone, [load_descriptor(name) for name in PAPER_DESCRIPTORS])
    with backbone.layers.conv5_3.register_forward_hook(lambda *_: calls.append(1)):
        features = network(batch)
    assert len(calls) == 2  # It runs once for all_AR, and once for all the others.
    for vectors, (layer, activations) in zip(features, PAPER_DESCRIPTORS.values(), strict=True):
        for vector, x in zip(vectors, batch.split(1), strict=True):
            for name in backbone.list_stages(layer):
                x = activations.get(name, backbone.layers.get_submodule(name))(x)
            expected = x.flatten() / x.sum().clamp(min=1e-30)
            torch.testing.assert_close(vector, expected, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("name", ["vgg_mini", "vgg16_imagenet", "mobilefacenet"])
@torch.no_grad()
def test_a_face_has_the_same_features_alone_and_in_a_batch(name, request):
    if name == "mobilefacenet":
        request.getfixturevalue("shared_directory")
    weights = request.getfixturevalue("imagenet_weights") if name == "vgg16_imagenet" else None
    model = make_model_spec(name, weights=weights)
    activation = ComponentSpec("activation", "ab_relu", {"alpha": 0.1})
    model = model.with_activation(activation, model.backbone.meta_backbone.sites)
    descriptors = [Descriptor("embedding"), Descriptor("mirrored", mirror=True)]
    embedder = Embedder(model, descriptors, InferenceConfig())
    batch = load_images(embedder.input_size, 2)
    (batched, _), (alone, mirrored) = embedder(batch), embedder(batch[1:])
    assert batched[1] == pytest.approx(alone[0], abs=1e-5)
    unfolded = model.build()(torch.from_numpy(np.stack([batch[1], batch[1, :, ::-1]]))).sum(0)
    assert mirrored[0] == pytest.approx((unfolded / unfolded.norm()).tolist(), abs=1e-5)


@torch.no_grad()
def test_fused_mobilefacenet_equals_the_plain_layers_at_every_batch_size(shared_directory):
    model = make_model_spec("mobilefacenet")
    embedder = Embedder(model, [Descriptor("embedding")], InferenceConfig(device="cpu"))
    images = np.random.default_rng(0).integers(256, size=(11, 112, 112, 3), dtype=np.uint8)
    expected = torch.nn.functional.normalize(model.build()(torch.from_numpy(images))).numpy()
    for size in (9, 1, 11, 2, 1):
        assert embedder(images[:size])[0] == pytest.approx(expected[:size], abs=1e-5)


def test_an_all_zero_descriptor_stays_zero():
    assert not Descriptor("d", scaling="sum").finalize_features(torch.zeros(2, 3)).any()


@pytest.mark.parametrize(
    ("layer", "site", "message"),
    [
        ("fc9", "relu6", "Unknown layer"),
        ("relu7", "relu9", "Unknown activation site"),
        ("pool5", "relu6", "relu6 runs after its layer pool5"),
    ],
)
def test_an_invalid_layer_or_site_is_reported(layer, site, message):
    descriptor = Descriptor("d", layer, {site: ComponentSpec("activation", "relu")})
    with pytest.raises(UserError, match=message):
        DescriptorNetwork(MINI_MODEL.build(), [descriptor])


def test_the_cache_key_covers_everything_that_affects_the_features(tmp_path, monkeypatch):
    embedder_class = Mock(wraps=Embedder)
    monkeypatch.setattr(extraction, "Embedder", embedder_class)
    faces = load_test_dataset(cache_directory=tmp_path, synthetic=SyntheticConfig(2, 4))
    defaults = {
        "faces": faces,
        "model": MINI_MODEL,
        "descriptors": [Descriptor("a")],
        "config": InferenceConfig(),
    }
    (features,) = extract_features(**defaults)
    (cached,) = extract_features(**defaults | {"descriptors": [Descriptor("b", distance="l1")]})
    assert embedder_class.call_count == 1
    assert np.array_equal(features, cached)
    sigmoid, bias = ComponentSpec("activation", "sigmoid"), {"layers.fc7.bias": torch.ones(128)}
    for overrides in (
        {"faces": faces.drop_samples(np.arange(len(faces)) == 0)},
        {"model": make_model_spec(seed=1)},
        {"model": MINI_MODEL.with_activation(sigmoid, ["relu7"])},
        {"model": ModelSpec(MINI_MODEL.backbone, trained_tensors=bias)},
        {"descriptors": [Descriptor("a", mirror=True)]},
        {"config": InferenceConfig("bfloat16")},
    ):
        assert not np.array_equal(extract_features(**defaults | overrides)[0], features)
