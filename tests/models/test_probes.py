"""The network that runs is the one that the settings describe, or the job is refused."""

import random
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import faceprobe
from faceprobe import ABReLU, FaceModule, UserError
from faceprobe.models.backbone_spec import BackboneSpec
from faceprobe.models.components import ComponentSpec
from faceprobe.models.probes import probe_inference, probe_training
from faceprobe.models.specs import ModelSpec
from faceprobe.storage.catalog import Catalog
from faceprobe.training.sync_batch_norm import SyncBatchNormPlugin
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_run_checkpoint,
    make_model_spec,
    read_epoch_metrics,
    read_mean_score,
    write_files,
)
from tests.models import networks

DATASET_OVERRIDES = *SMALL_DATASET_OVERRIDES, "logger=csv"
TRAIN = "train", *DATASET_OVERRIDES, "trainer.max_epochs=1", "trainer.precision=32", "batch_size=7"
IMAGES = torch.randint(256, (3, 16, 16, 3), generator=torch.Generator().manual_seed(0)).byte()


def select_network(name):
    return f"backbone._target_={networks.__name__}.{name}"


def make_backbone_spec(name, seed=0, weights=None, **options):
    target = f"{networks.__name__}.{name}"
    return BackboneSpec(ComponentSpec("backbone", target, options, target), weights, seed=seed)


def make_model(name, activation=None, activation_options=None, sites=None, **options):
    model = ModelSpec(make_backbone_spec(name, **options))
    if activation is None:
        return model
    spec = ComponentSpec("activation", activation, activation_options or {})
    return model.with_activation(spec, sites or model.sites)


def read_job_config(run):
    return yaml.safe_load((list_job_directories(run)[0] / "config.yaml").read_text())


def assert_checkpoint_reproduces_map(run_cli, run):
    run_cli("retrieve", *DATASET_OVERRIDES, f"checkpoint=outputs/{run}", "name=scored")
    expected = read_epoch_metrics(run)["map"].iloc[-1]
    assert read_mean_score("scored", "map") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("ConstantBuffer", {}, False),
        ("SelfSeeded", {}, False),
        ("SelfLoading", {}, True),
        ("SelfLoading", {"prefix": "unmatched."}, False),
        ("DeclaredPretrained", {}, True),
    ],
)
def test_a_network_is_pretrained_if_it_loaded_weights(
    name, options, expected, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    torch.save(networks.build_block(3, 8).state_dict(), "first.pt")
    assert make_backbone_spec(name, **options).is_pretrained == expected


def test_batch_norm_trains_in_an_untrained_network_with_a_constant_buffer(run_cli):
    run_cli(*TRAIN, select_network("ConstantBuffer"), "name=a")
    assert read_job_config("a")["backbone"]["batch_norm"] == "train"
    state = load_run_checkpoint("a")["state_dict"]
    assert state["backbone.layers.network.first.1.num_batches_tracked"] == 2


def test_a_derived_spec_still_detects_that_the_constructor_loads_other_weights(run_cli):
    torch.save(networks.build_block(3, 8).state_dict(), "first.pt")
    original = make_model("SelfLoading")
    stored = original.to_stored()
    torch.save(networks.build_block(3, 8).state_dict(), "first.pt")
    model = ModelSpec.from_stored(stored, {}, Catalog(), 2)
    model = model.with_activation(ComponentSpec("activation", "relu"), ["first.2"])
    with pytest.raises(UserError, match="now loads other weights"):
        model.truncate_after("first").relocate_weights(None, Path(), None)


def test_a_checkpoint_runs_the_activations_that_the_job_records(run_cli):
    def list_activation_types(*overrides):
        backbone = faceprobe.load_backbone("outputs/a", overrides)
        return [type(backbone.get_module(site).activation) for site in ("relu1_1", "relu7")]

    prelu = "activation._target_=torch.nn.PReLU"
    run_cli(*TRAIN_ARGUMENTS, "trainer.max_epochs=1", prelu, "name=a")
    assert list_activation_types() == [nn.PReLU, nn.PReLU]
    assert list_activation_types("activation=native") == [nn.ReLU, nn.ReLU]
    assert list_activation_types("activation.sites=relu7") == [nn.ReLU, nn.PReLU]
    assert list_activation_types("activation=ab_relu", "activation.sites=relu7") == [
        nn.ReLU,
        ABReLU,
    ]

    run_cli(*TRAIN, "checkpoint=outputs/a", "activation=native", "name=b")
    assert read_job_config("b")["activation"]["name"] == "native"
    assert load_run_checkpoint("b")["faceprobe"]["model"]["activations"] == {}


def test_a_checkpoint_with_several_activations_keeps_them_and_is_recorded_as_mixed(run_cli):
    run_cli(*TRAIN_ARGUMENTS, "trainer.max_epochs=1", "name=a")
    content = load_run_checkpoint("a")
    content["faceprobe"]["model"]["activations"]["relu7"] |= {"name": "sigmoid", "options": {}}
    torch.save(content, "mixed.ckpt")
    run_cli(*TRAIN, "checkpoint=mixed.ckpt", "name=b")
    assert read_job_config("b")["activation"]["name"] == "mixed"
    layers = FaceModule.load_from_checkpoint("outputs/b").backbone.layers
    assert [type(layers.relu6.activation), type(layers.relu7.activation)] == [ABReLU, nn.Sigmoid]
    backbone = faceprobe.load_backbone("mixed.ckpt", ["activation=native"])
    assert type(backbone.layers.relu7.activation) is nn.ReLU


def test_inference_runs_the_new_activation_of_a_transformer_layer():
    backbone = make_model("Transformer", "sigmoid").build()
    unfused = backbone(IMAGES)  # PyTorch fuses the layer only without gradients.
    with torch.no_grad():
        torch.testing.assert_close(backbone(IMAGES), unfused)
        assert not torch.allclose(make_model("Transformer").build()(IMAGES), unfused, atol=1e-2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            {"name": "Transformer", "activation": "ab_relu", "batch_first": False},
            "other images in its batch, starting at .*'encoder.layers.0.activation'",
        ),
        ({"name": "BatchStatistics"}, "other images in its batch, starting at .*'second.1'"),
        ({"name": "AlwaysDropping"}, "two copies of one image different embeddings"),
        ({"name": "SequenceFirstOutput"}, "16 rows for 3 images"),
        ({"name": "UncalledLazy"}, "does not initialize the lazy tensors spare.weight"),
        (
            {
                "name": "ModeDependent",
                "activation": "relu",
                "sites": ["extra"],
                "is_training": True,
            },
            "does not call the new activation at extra in inference",
        ),
    ],
)
def test_a_network_that_fails_the_inference_probe_is_refused(model, message):
    with pytest.raises(UserError, match=message):
        make_model(**model).build()


@pytest.mark.parametrize(
    "name",
    ["vgg_mini", *(pytest.param(n, marks=pytest.mark.slow) for n in ("iresnet", "mobilefacenet"))],
)
def test_the_built_in_networks_and_activations_pass_the_probes_that_jobs_skip(name, request):
    if name == "mobilefacenet":
        request.getfixturevalue("shared_directory")  # It has the pretrained weights.
    model = make_model_spec(name)
    names = sorted(set(Catalog().list_files("activation")) - {"native"})
    specs = [ComponentSpec("activation", activation) for activation in names]
    model = model.with_activations(dict(zip(model.sites, cycle(specs))))
    backbone = model.build()
    assert not model.needs_probe(backbone)
    activations = model.get_activation_modules(backbone)
    probe_inference(backbone, lambda images: [backbone(images)], activations)
    probe_training(backbone, activations)


def test_a_network_that_rejects_nan_passes_the_probe():
    assert make_model("NanRejecting", "ab_relu").build()(IMAGES).isfinite().all()


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("ModeDependent", ["backbone.is_training=false", "activation=relu"], "extra in training"),
        ("MaskToken", ["backbone.freeze_until=first"], "cannot freeze mask_token"),
        ("MostlyFunctional", ["activation=relu"], "calls them as functions"),
        ("Viewing", ["backbone.channels_last=true"], "fails with backbone.channels_last=true"),
    ],
)
def test_train_refuses_a_network_before_its_first_step(run_cli, name, overrides, message):
    assert message in run_cli(*TRAIN, select_network(name), *overrides, expect_failure=True).err
    assert not list(Path().glob("outputs/**/*.ckpt"))


def test_the_activations_of_a_descriptor_are_probed(run_cli):
    write_files("custom", {"descriptor/every.yaml": "activations: {all: {name: ab_relu}}"})
    backbone = select_network("Transformer"), "backbone.batch_first=false"
    arguments = *DATASET_OVERRIDES, *backbone, "--config-dir=custom"
    error = run_cli("retrieve", *arguments, "descriptors=[every]", expect_failure=True).err
    assert "depends on the other images" in error


def test_the_probes_change_no_state():
    def get_state():
        numpy_state = np.random.get_state()[1].tolist()  # noqa: NPY002
        modes = [module.training for module in backbone.modules()]
        return torch.get_rng_state().tolist(), random.getstate(), numpy_state, modes

    model = make_model("StochasticDepth", "ab_relu")
    backbone = model.build()
    backbone.trains_batch_norm = True
    backbone.freeze_until("first")
    before = get_state()
    probe_training(backbone, model.get_activation_modules(backbone))
    model.build()
    assert get_state() == before
    torch.testing.assert_close(backbone.state_dict(), model.backbone.build().state_dict())
    assert all(parameter.grad is None for parameter in backbone.parameters())


def test_gates_and_position_biases_are_not_sites():
    assert make_model("build_gated_with_neck").sites == ["0.first.2", "0.second.2", "1.2"]


@pytest.mark.parametrize(
    ("activation", "options"), [("relu", {}), ("leaky_relu", {"negative_slope": 0.0})]
)
def test_a_replacement_overwrites_its_input_as_the_native_activation_did(activation, options):
    results = []
    for model in (
        make_model("InPlaceResidual"),
        make_model("InPlaceResidual", activation, options),
    ):
        backbone = model.build()
        (embeddings := backbone(IMAGES)).square().sum().backward()
        results.append([embeddings, *(parameter.grad for parameter in backbone.parameters())])
    torch.testing.assert_close(*results)


def test_a_model_that_was_saved_without_write_back_computes_what_it_was_trained_on():
    model = make_model("InPlaceResidual", "leaky_relu")
    stored = model.to_stored()
    del stored["writes_back"]
    earlier = ModelSpec.from_stored(stored, {}, Catalog(), 2)
    backbone = earlier.with_activations(model.activations).build()
    network = backbone.layers.network
    x = network.stem(backbone.layers.input(IMAGES))
    expected = network.conv(nn.functional.leaky_relu(x)) + x
    torch.testing.assert_close(backbone(IMAGES), expected.flatten(1))
    assert earlier.fingerprint != model.fingerprint


@pytest.mark.parametrize("name", ["Lazy", "NumpyInitialized"])
def test_the_seed_determines_the_initial_weights(name):
    first, second, reseeded = (make_backbone_spec(name, seed).build()(IMAGES) for seed in (0, 0, 1))
    assert torch.equal(first, second)
    assert not torch.equal(first, reseeded)


def test_a_weights_file_loads_into_lazy_layers(tmp_path):
    trained = make_backbone_spec("Lazy", seed=1).build()
    torch.save(trained.layers.network.state_dict(), path := tmp_path / "lazy.pt")
    assert torch.equal(make_backbone_spec("Lazy", 0, str(path)).build()(IMAGES), trained(IMAGES))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("build_lazy_sequence", ["backbone.freeze_until=2"]), ("Squeezing", [])],
)
def test_the_checkpoint_reproduces_the_scores(run_cli, name, overrides):
    optimizer = "optimizer=adamw", "optimizer.lr=0.01"
    run_cli(*TRAIN, select_network(name), *overrides, *optimizer, "name=a")
    assert_checkpoint_reproduces_map(run_cli, "a")


def test_freezing_the_layer_named_0_keeps_its_activation_native(run_cli):
    overrides = "backbone.freeze_until=0", "activation=ab_relu"
    run_cli(*TRAIN, select_network("build_lazy_sequence"), *overrides, "name=a")
    assert list(load_run_checkpoint("a")["faceprobe"]["model"]["activations"]) == ["3"]


def test_an_evaluation_cache_is_computed_from_the_trained_tensors():
    initial = make_model("CachedBias")
    trained = ModelSpec(initial.backbone, {}, {"layers.network.bias": torch.ones(8, 1, 1)})
    torch.testing.assert_close(trained.build()(IMAGES), initial.build()(IMAGES) + 100)


def test_freezing_includes_the_parameters_before_the_module_and_no_later_ones():
    backbone = make_model("Transformer").build()
    backbone.freeze_until("encoder.layers.0")
    network = backbone.layers.network
    expected = {network.output_scale, *network.encoder.layers[1].parameters()}
    assert {parameter for parameter in network.parameters() if parameter.requires_grad} == expected


@pytest.mark.parametrize("is_normalized", [False, True])
def test_a_network_that_squeezes_embeds_a_single_image(is_normalized):
    backbone = make_model("Squeezing", is_normalized=is_normalized).build()
    torch.testing.assert_close(backbone(IMAGES[:1]), backbone(IMAGES)[:1])


@pytest.mark.slow
def test_the_export_of_a_network_that_squeezes_embeds_a_single_image(run_cli):
    run_cli("export", select_network("Squeezing"), "file=a.onnx")
    exported = faceprobe.load_backbone("a.onnx")
    expected = nn.functional.normalize(make_model("Squeezing").build()(IMAGES))
    for count in (1, 3):
        torch.testing.assert_close(exported(IMAGES[:count]), expected[:count].detach())


def test_a_narrow_strided_pointwise_convolution_trains_without_channels_last(run_cli):
    assert not make_model("NarrowShortcut").build().channels_last  # Training would crash.
    run_cli(*TRAIN, select_network("NarrowShortcut"), "backbone.preprocessing.size=112", "name=a")
    assert len(read_epoch_metrics("a")) == 2


def test_the_memory_format_is_a_setting_that_a_checkpoint_remembers(run_cli):
    def is_contiguous(*overrides):
        backbone = faceprobe.load_backbone("outputs/a", overrides)
        output = backbone.run_stages(backbone.make_dummy_images(), backbone.list_stages("conv1_2"))
        return [output.is_contiguous(), backbone.layers.conv1_2.weight.is_contiguous()]

    run_cli(*TRAIN_ARGUMENTS, "trainer.max_epochs=1", "backbone.channels_last=false", "name=a")
    assert is_contiguous() == [True, True]
    assert is_contiguous("backbone.channels_last=true") == [False, False]


def test_a_subclass_of_a_pretrained_backbone_is_a_valid_target(run_cli):
    state = networks.TinyVGG(None).to_empty(device="cpu").layers.state_dict()
    torch.manual_seed(0)
    torch.save({key: 0.2 * torch.randn_like(tensor) for key, tensor in state.items()}, "tiny.pt")
    run_cli(*TRAIN, select_network("TinyVGG"), "backbone.weights=tiny.pt", "name=a")
    assert read_job_config("a")["backbone"]["batch_norm"] == "frozen"
    assert_checkpoint_reproduces_map(run_cli, "a")


def test_sync_batchnorm_converts_torch_layers_and_refuses_one_that_overrides_forward():
    class NormWithActivation(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    network = networks.TwoBlocks()
    assert type(SyncBatchNormPlugin(network).apply(network).first[1]) is nn.SyncBatchNorm
    network.second[1] = NormWithActivation(8)
    with pytest.raises(UserError, match=r"sync_batchnorm=true would replace second\.1"):
        SyncBatchNormPlugin(network)
