import argparse
import os
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning_fabric.utilities.data import AttributeDict
from pytorch_lightning.callbacks import ModelCheckpoint
from safetensors.torch import save_file
from torch import nn

from faceprobe import UserError
from faceprobe.models.backbones.mobilefacenet import MobileFaceNet
from faceprobe.models.specs import ModelSpec
from faceprobe.models.weight_assignment import assign_weights
from faceprobe.models.weight_files import read_state_dict
from faceprobe.storage.catalog import Catalog
from tests.helpers import make_model_spec

PATH = Path("weights.pth")


def make_network(seed=0, block_count=2, **last_layers):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)) for _ in range(block_count)]
    return nn.Sequential(OrderedDict(body=nn.Sequential(*blocks), **last_layers))


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


TRAINING_METADATA = {
    "args": argparse.Namespace(lr=0.1, output=Path("runs")),
    "hyper_parameters": AttributeDict(lr=0.1),
    "callbacks": {ModelCheckpoint: {"best_model_score": torch.tensor(0.9)}},
    "metric": np.float64(0.9),
    "optimizer": {"state": {0: {"momentum_buffer": torch.ones(3)}}},
}
WRAPPERS = {
    "plain": lambda state: state,
    "ddp": lambda state: add_prefix("module.", state),
    "compiled": lambda state: add_prefix("_orig_mod.", state),
    "compiled ddp": lambda state: add_prefix("_orig_mod.module.", state),
    "compiled child": lambda state: {k.replace(".", "._orig_mod.", 1): v for k, v in state.items()},
    "no counters": lambda state: {k: v for k, v in state.items() if "num_batches" not in k},
    "state_dict": lambda state: {"epoch": 1, "state_dict": state},
    "state_dict_backbone": lambda state: {"state_dict_backbone": state, "state_dict_fc": {}},
    "training script": lambda state: {"model": add_prefix("module.", state), **TRAINING_METADATA},
    "beside an average": lambda state: state | {"model_ema": make_network(2).state_dict()},
    "head": lambda state: add_prefix("model.", state) | {"head.kernel": torch.ones(3, 9)},
}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_state_dict_loads_like_an_unwrapped_one(wrapper, is_zip, tmp_path):
    expected, network, path = make_network(1).state_dict(), make_network(), tmp_path / "a.pth"
    torch.save(WRAPPERS[wrapper](expected), path, _use_new_zipfile_serialization=is_zip)
    assign_weights(network, read_state_dict(path), path)
    torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)


def test_prefixed_half_precision_safetensors_load_on_the_meta_device(tmp_path):
    expected, path = make_network(1).half().state_dict(), tmp_path / "a.safetensors"
    save_file(add_prefix("module.", WRAPPERS["no counters"](expected)), path)
    with torch.device("meta"):
        network = make_network()
    assign_weights(network, read_state_dict(path), path)
    assert network.body[0][0].weight.dtype == torch.float32
    torch.testing.assert_close(network.half().state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "module.backbone."])
def test_the_tensors_of_a_deeper_network_are_refused_by_name(prefix):
    state = add_prefix(prefix, make_network(block_count=3).state_dict())
    with pytest.raises(UserError, match=rf"no use for 6 of 21 tensors \({prefix}body.2.0.weight"):
        assign_weights(make_network(), state, PATH)


def test_any_one_missing_reshaped_or_added_tensor_is_refused_by_name():
    state = WRAPPERS["no counters"](make_network(fc=nn.Linear(3, 2)).state_dict())
    for key in state:
        for changed_state in (
            {other: tensor for other, tensor in state.items() if other != key},
            state | {key: state[key][None]},
            state | {f"{key}_2": state[key]},
        ):
            with pytest.raises(UserError, match=key):
                assign_weights(make_network(fc=nn.Linear(3, 2)), changed_state, PATH)


def test_only_a_known_classifier_may_be_left_over():
    def make_state(name):
        return make_network(**{name: nn.Linear(3, 9)}).state_dict()

    assign_weights(make_network(fc=nn.Identity()), make_state("fc"), PATH)
    assign_weights(make_network(), make_state("margin"), PATH, classifier_names=["margin"])
    with pytest.raises(UserError, match=r"margin\.weight, margin\.bias"):
        assign_weights(make_network(), make_state("margin"), PATH)
    with pytest.raises(UserError, match=r"body\.0\.fc\.bias"):
        assign_weights(make_network(), make_state("fc") | {"body.0.fc.bias": torch.ones(3)}, PATH)


def test_a_file_with_two_networks_is_refused():
    state = make_network().state_dict()
    with pytest.raises(UserError, match=r"no use for .*teacher\.body"):
        assign_weights(
            make_network(), add_prefix("student.", state) | add_prefix("teacher.", state), PATH
        )


def test_a_child_named_module_and_a_computed_buffer_are_not_left_over():
    network, source = (make_network(seed, module=nn.Linear(3, 2)) for seed in (0, 1))
    network.register_buffer("mask", torch.ones(2), persistent=False)
    assign_weights(
        network, add_prefix("module.", source.state_dict() | {"mask": network.mask}), PATH
    )
    torch.testing.assert_close(network.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_tied_parameters_stay_tied():
    network = make_network()
    network.body[1][0].weight = network.body[0][0].weight
    assign_weights(network, {k: v.clone() for k, v in network.state_dict().items()}, PATH)
    assert network.body[1][0].weight is network.body[0][0].weight


def test_code_beside_the_state_dict_does_not_run(tmp_path):
    class CreatesDirectoryOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    arguments = argparse.Namespace(hook=CreatesDirectoryOnLoad())
    torch.save({"state_dict": make_network().state_dict(), "args": arguments}, tmp_path / "a.pth")
    with pytest.raises(UserError, match="more than tensors"):
        read_state_dict(tmp_path / "a.pth")
    assert not (tmp_path / "created").exists()


def test_a_file_without_a_known_entry_is_refused_with_its_keys(tmp_path):
    torch.save({"epoch": 1, "encoder": make_network().state_dict()}, tmp_path / "a.pth")
    with pytest.raises(UserError, match=r"Its keys are \['epoch', 'encoder'\]"):
        read_state_dict(tmp_path / "a.pth")


def test_a_faceprobe_checkpoint_is_refused_as_a_weights_file():
    path = next((Path(__file__).parents[1] / "stored" / "format2").rglob("last.ckpt"))
    with pytest.raises(UserError, match="Pass it as checkpoint="):
        read_state_dict(path)


def test_mobilefacenet_takes_a_prefix_and_refuses_a_further_block(shared_directory, tmp_path):
    path = shared_directory / "models" / "mobilefacenet.pt"
    state = add_prefix("module.", read_state_dict(path))
    torch.save(state, copy := tmp_path / "a.pth")
    torch.testing.assert_close(MobileFaceNet(copy).state_dict(), MobileFaceNet(path).state_dict())
    torch.save(state | {"module.features.15.conv.2.weight": torch.ones(1)}, copy)
    with pytest.raises(UserError, match=r"module\.features\.15\.conv\.2\.weight"):
        MobileFaceNet(copy)


def test_a_saved_model_opens_with_the_left_over_tensors_that_it_was_saved_with(
    shared_directory, tmp_path
):
    state = read_state_dict(shared_directory / "models" / "mobilefacenet.pt")
    torch.save(state | {"margin.weight": torch.ones(1)}, path := tmp_path / "a.pth")
    model = make_model_spec("mobilefacenet", weights=path)
    assert ModelSpec.from_stored(model.to_stored(), {}, Catalog(), 2).build().feature_count == 128
    with pytest.raises(UserError, match=r"margin\.weight"):
        model.build()


def test_timm_refuses_a_deeper_resnet_and_ignores_the_classifier(tmp_path):
    timm = pytest.importorskip("timm", reason="needs timm, the extra of that name")
    with torch.device("meta"):
        state = timm.create_model("resnet34").state_dict()
    path = tmp_path / "resnet34.pth"
    torch.save({key: torch.zeros(()).expand(tensor.shape) for key, tensor in state.items()}, path)
    assert make_model_spec("timm", weights=path, model="resnet34").build().feature_count == 512
    with pytest.raises(UserError, match=r"no use for 80 of 218 tensors \(layer1\.2\.conv1"):
        make_model_spec("timm", weights=path, model="resnet18").build()
    spec = make_model_spec("timm", weights=path, model="resnet18").backbone
    assert replace(spec, is_stored=True).build().feature_count == 512
