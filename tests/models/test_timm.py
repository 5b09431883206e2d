from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback
from torch import nn

from faceprobe import FaceModule, UserError
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TRAIN_ARGUMENTS,
    load_run_checkpoint,
    make_model_spec,
    read_mean_score,
    read_run_results,
)

timm = pytest.importorskip("timm", reason="needs timm, the extra of that name")
UNTRAINED_OVERRIDES = "backbone=timm", "backbone.pretrained=false"
SMALL_SWIN_OPTIONS = {"img_size": 64, "embed_dim": 12, "depths": [1, 2, 1, 1]}


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_features_and_preprocessing_match_timm(name, tmp_path):
    reference = timm.create_model(name).eval()
    torch.save(reference.state_dict(), path := tmp_path / "a.pth")
    backbone = make_model_spec("timm", weights=str(path), model=name).build()
    config = reference.pretrained_cfg
    images = torch.randint(256, (2, *config["input_size"][1:], 3), generator=torch.manual_seed(0))
    x = (images / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    feature_map = reference.forward_features(x.permute(0, 3, 1, 2))
    expected = reference.forward_head(feature_map, pre_logits=True)
    torch.testing.assert_close(backbone(images.byte()), expected, atol=1e-4, rtol=1e-4)
    assert backbone.sites


def test_a_partly_frozen_model_trains_with_ab_relu_and_its_checkpoint_scores_the_same(run_cli):
    model = *UNTRAINED_OVERRIDES, "backbone.model=test_vit", "backbone.img_size=32"
    overrides = "activation=ab_relu", "backbone.freeze_until=blocks.3"
    run_cli(*TRAIN_ARGUMENTS, *model, *overrides, "name=a")
    assert read_run_results("a").metric.str.startswith("active/blocks.5").any()
    run_cli("retrieve", *SMALL_DATASET_OVERRIDES, "checkpoint=outputs/a", "logger=csv", "name=b")
    expected = read_mean_score("a", "map", epoch=2)
    assert read_mean_score("b", "map") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["resnet81", "hf-hub:someone/resnet18"])
def test_names_outside_timms_registry_are_rejected(name):
    with pytest.raises(UserError, match="timm has no model"):
        make_model_spec("timm", model=name).build()


def make_untrained_spec(name, **options):
    return make_model_spec("timm", model=name, pretrained=False, **options)


def test_a_constant_blur_filter_does_not_make_a_model_pretrained():
    assert not make_untrained_spec(
        "resnetblur18", layers=[1, 1, 1, 1], channels=[8, 8, 8, 8]
    ).backbone.is_pretrained


@pytest.mark.parametrize(
    ("name", "options", "expected_names"),
    [
        ("test_nfnet", {}, {"act1", "act2", "act2b", "act3", "act4", "final_act"}),
        pytest.param("caformer_s18", {}, {"act", "act1"}, marks=pytest.mark.slow),
        ("swinv2_tiny_window8_256", SMALL_SWIN_OPTIONS, {"act"}),
        ("efficientvit_b0", {}, {"act", "2"}),
    ],
)
def test_the_sites_are_the_main_activations(name, options, expected_names):
    spec = replace(make_untrained_spec(name, **options).backbone, preprocessing={"size": 64})
    sites = spec.meta_backbone.select_default_sites(spec.meta_backbone.module_paths, "activation")
    assert {site.rpartition(".")[2] for site in sites} == expected_names
    assert not any("attn" in site for site in sites)


def test_freezing_a_vision_transformer_freezes_its_embeddings():
    backbone = make_untrained_spec("test_vit", img_size=32).build()
    backbone.freeze_until("blocks.4")
    network = backbone.layers.network
    trainable = {name for name, item in network.named_parameters() if item.requires_grad}
    assert {name.split(".")[0] for name in trainable} == {"blocks", "norm"}


class ConversionRecorder(Callback):
    """Converts a copy of the backbone as DDP would, and stops: `SyncBatchNorm` needs GPUs."""

    def on_fit_start(self, trainer, module):
        plugin, original = trainer._accelerator_connector._layer_sync, module.backbone.eval()
        converted = plugin.apply(deepcopy(original))
        assert all(isinstance(norm, nn.SyncBatchNorm) for norm in converted.batch_norms)
        images, call_counts = torch.randint(256, (2, 32, 32, 3)), []
        for backbone in (converted, plugin.revert(deepcopy(converted))):
            calls = []
            for site in original.sites:
                backbone.get_module(site).register_forward_hook(lambda *_, c=calls: c.append(1))
            assert torch.equal(backbone(images), original(images))
            call_counts.append(len(calls))
        raise UserError(f"activation calls: {call_counts}")


def test_sync_batchnorm_keeps_the_activations_inside_batch_norm(run_cli):
    model = "backbone.model=mobilenetv2_050", "backbone.preprocessing.size=32"
    callback = f"callbacks.recorder._target_={__name__}.ConversionRecorder"
    arguments = *UNTRAINED_OVERRIDES, *model, callback, "trainer.sync_batchnorm=true"
    error = run_cli(*TRAIN_ARGUMENTS, *arguments, expect_failure=True).err
    assert "activation calls: [35, 35]" in error


@pytest.mark.parametrize("source", ["hub", "file"])
def test_a_fine_tuned_checkpoint_opens_without_the_pretrained_weights(run_cli, monkeypatch, source):
    state = timm.create_model("test_resnet").state_dict()
    torch.save(state, "pretrained.pth")
    weights = ["backbone.weights=pretrained.pth"] if source == "file" else []
    model = "backbone=timm", "backbone.model=test_resnet", "backbone.preprocessing.size=32"
    with monkeypatch.context() as patch:
        patch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: dict(state))
        run_cli(*TRAIN_ARGUMENTS, *model, *weights, "trainer.max_epochs=1", "name=a")
    settings = load_run_checkpoint("a")["faceprobe"]["training"]["settings"]
    assert settings["backbone.batch_norm"] == "frozen"

    Path("pretrained.pth").unlink()
    monkeypatch.delattr("timm.models._builder.load_pretrained")
    run_cli("retrieve", *SMALL_DATASET_OVERRIDES, "checkpoint=outputs/a", "logger=csv", "name=b")
    expected = read_mean_score("a", "map", epoch=1)
    assert read_mean_score("b", "map") == pytest.approx(expected, abs=1e-3)
    assert FaceModule.load_from_checkpoint("outputs/a").backbone.size == 32


def test_timms_options_are_passed_through_and_stored(run_cli):
    options = "backbone.model=test_vit", "backbone.img_size=32", "backbone.drop_path_rate=0.25"
    run_cli(*TRAIN_ARGUMENTS, *UNTRAINED_OVERRIDES, *options, "trainer.max_epochs=1", "name=a")
    backbone = FaceModule.load_from_checkpoint("outputs/a").backbone
    assert backbone.size == 32
    assert backbone.layers.network.blocks[-1].drop_path1.drop_prob == pytest.approx(0.25)

    content = load_run_checkpoint("a")
    content["faceprobe"]["model"]["backbone"]["options"]["checkpoint_path"] = "other.pth"
    torch.save(content, "edited.ckpt")
    with pytest.raises(UserError, match=r"backbone\.checkpoint_path is not passed to timm"):
        FaceModule.load_from_checkpoint("edited.ckpt")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"drop_paths": 0.1}, "does not accept .*drop_paths"), ({"img_size": [32, 64]}, "square")],
)
def test_an_invalid_option_is_refused_by_name(options, message):
    with pytest.raises(UserError, match=message):
        make_untrained_spec("test_vit", **options).build()
