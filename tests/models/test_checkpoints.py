"""Loading a checkpoint, scoring it, and fine-tuning from it."""

import shutil
from pathlib import Path

import pytest
import torch

from faceprobe import FaceModule, UserError
from tests.helpers import (
    REPOSITORY_ROOT,
    SMALL_DATASET_OVERRIDES,
    TRAIN_ARGUMENTS,
    load_run_checkpoint,
    read_epoch_metrics,
    read_mean_score,
    write_files,
)

DATASET_OVERRIDES = *SMALL_DATASET_OVERRIDES, "logger=csv"
TRAIN_ONE_EPOCH = *TRAIN_ARGUMENTS, "trainer.max_epochs=1"
FINE_TUNE = "train", *DATASET_OVERRIDES, "trainer.max_epochs=1", "trainer.precision=32"


@pytest.mark.parametrize("head", ["softmax", "arcface"])
def test_fine_tuning_keeps_the_model_and_for_the_same_identities_the_head(run_cli, head):
    overrides = f"head={head}", "activation._target_=torch.nn.PReLU", "illumination=tan_triggs"
    run_cli(*TRAIN_ONE_EPOCH, *overrides, "name=a")
    run_cli(*FINE_TUNE, "checkpoint=outputs/a", "backbone.freeze_until=pool2", "name=b")
    metrics = ["val_loss", "val_error", "map"]
    expected = read_epoch_metrics("a")[metrics].iloc[-1].tolist()
    assert read_epoch_metrics("b")[metrics].iloc[0].tolist() == pytest.approx(expected, rel=1e-4)

    other_identities = "dataset.synthetic.people=4", "dataset.synthetic.seed=1"
    output = run_cli(*FINE_TUNE, *other_identities, "checkpoint=outputs/b", "name=c").out
    assert "head is reinitialized" in output
    if head == "softmax":  # The remaining checks do not depend on the head.
        # The 15 training images of the first run are still excluded from the 35.
        run_cli("retrieve", *DATASET_OVERRIDES, "checkpoint=outputs/c", "name=d")
        assert read_mean_score("d", "queries") == 20
        error = run_cli(*FINE_TUNE, "checkpoint=outputs/a", "backbone=vggface", expect_failure=True)
        assert "backbone is vgg_mini" in error.err


def test_a_new_split_does_not_validate_on_the_checkpoints_training_images(run_cli):
    run_cli(*TRAIN_ONE_EPOCH, "name=a")
    output = run_cli(*TRAIN_ONE_EPOCH, "checkpoint=outputs/a", "seed=1", "name=b").out
    first_images = set(load_run_checkpoint("a")["faceprobe"]["trained_on"])
    all_images = set(load_run_checkpoint("b")["faceprobe"]["trained_on"])
    assert first_images < all_images
    assert f"Not validating on {len(all_images) - 15} images" in output
    run_cli("retrieve", *DATASET_OVERRIDES, "checkpoint=outputs/b", "name=c")
    expected = read_mean_score("b", "map", epoch=1)
    assert read_mean_score("c", "map") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("freeze_until", ["null", "block14"])
def test_train_and_retrieve_agree_on_a_mirrored_backbone(run_cli, shared_directory, freeze_until):
    # Every eighth image keeps the full range of lighting, so that mAP stays below 1.
    for identity_directory in (shared_directory / "data/exyaleb_sample").glob("*/*/"):
        (target := Path("faces", identity_directory.name)).mkdir(parents=True)
        for path in sorted(identity_directory.glob("*_P00A*"))[::8]:
            shutil.copy(path, target)
    dataset = "dataset=folder", "dataset.root=faces", "logger=csv"
    model = "backbone=mobilefacenet", "crop=none", f"backbone.freeze_until={freeze_until}"
    one_step = "trainer.max_steps=1", "trainer.max_epochs=1", "trainer.precision=32"
    run_cli("train", *dataset, *model, *one_step, "split.train=2", "batch_size=4", "name=a")
    run_cli("retrieve", *dataset, "checkpoint=outputs/a", "name=b")
    run_cli("retrieve", *dataset, "checkpoint=outputs/a", "mirror=false", "name=c")
    mirrored_map = read_mean_score("b", "map")
    assert mirrored_map == pytest.approx(read_epoch_metrics("a")["map"].iloc[-1], abs=1e-3)
    assert read_mean_score("c", "map") != pytest.approx(mirrored_map, abs=1e-3)


@pytest.mark.usefixtures("run_cli")  # It sets the working directory and restores sys.path.
@pytest.mark.parametrize(
    "component",
    [
        {"name": "untrusted.build", "options": {}},
        {"name": "relu", "options": {"inplace": {"_target_": "untrusted.build"}}},
        {"name": "relu", "options": {"_target_": "untrusted.build"}},
    ],
)
def test_a_checkpoint_cannot_select_the_code_that_runs(component):
    write_files("custom", {"untrusted.py": "open('imported', 'w').close()\nbuild = print"})
    content = torch.load(next(REPOSITORY_ROOT.glob("tests/stored/format1/runs/vgg/*/last.ckpt")))
    content["faceprobe"]["model"]["activations"]["relu6"] |= component
    content["hyper_parameters"] = {"_instantiator": "untrusted.build"}
    torch.save(content, "a.ckpt")
    with pytest.raises(UserError, match=r"untrusted\.build"):
        FaceModule.load_from_checkpoint("a.ckpt", config_dir="custom")
    assert not Path("imported").exists()
