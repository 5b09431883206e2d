import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from faceprobe import FaceModule
from faceprobe.data.sources.synthetic import SyntheticConfig
from faceprobe.runs.results import read_csv
from tests.helpers import (
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_test_dataset,
    read_epoch_metrics,
    read_wandb_records,
)


def test_what_a_run_shows_equals_what_its_checkpoint_does(run_cli):
    prelu = "activation._target_=torch.nn.PReLU", "activation.sites=[relu6]"
    run_cli(
        *TRAIN_ARGUMENTS,
        *prelu,
        "logger=[wandb,tensorboard]",
        "trainer.log_every_n_steps=2",
        "name=a",
    )
    (job,), last = list_job_directories("a"), read_epoch_metrics("a").iloc[-1]
    module, faces = (
        FaceModule.load_from_checkpoint(job),
        load_test_dataset(synthetic=SyntheticConfig(5, 7)),
    )
    outcomes = read_csv(job / "outcomes.csv").query("epoch == 2")
    rows = [n for n, sample in enumerate(faces.samples) if sample.record.name in set(outcomes.path)]
    images = torch.stack([torch.from_numpy(faces.load_input(row, 64)) for row in rows])

    predicted = [module.identities[n] for n in module(images).argmax(1)]
    assert outcomes.predicted.tolist() == predicted
    assert outcomes["map"].mean() == pytest.approx(last["map"], abs=1e-3)
    confusions = read_csv(job / "confusions.csv")
    assert 100 * confusions.images.sum() / len(rows) == pytest.approx(last.val_error)
    for site, within in (("relu6", 1e-3), ("relu4_1", 1e-3), ("relu1_1", 3)):  # the last is sampled
        output = module.backbone.run_stages(images, module.backbone.list_stages(site))
        assert last[f"active/{site}"] == pytest.approx(
            100 * (output > 0).numpy().mean(), abs=within
        )
    slope = module.backbone.layers.relu6.activation.weight.item()
    assert last["learned/relu6.weight"] == pytest.approx(slope) != 0.25

    steps = pd.read_csv(job / "steps.csv")
    assert steps.step.tolist() == [2, 4, 6, 8]
    assert (steps.images_per_second > 1).all()
    shown = {"train_error", "images_per_second", "active/relu6", "learned/relu6.weight"}
    tags = EventAccumulator(str(job / "tensorboard")).Reload().Tags()
    assert shown <= set(tags["scalars"])
    assert tags["tensors"] == ["confusions/text_summary"]
    logged = {name.partition(".path")[0] for row in read_wandb_records(job)[1] for name in row}
    assert shown | {"confusions"} <= logged
    assert (job / "errors.png").exists()
    assert not tags["images"] + list(job.glob("wandb/**/*.png"))


def test_with_nothing_changing_the_training_error_is_that_of_the_training_images(run_cli):
    run_cli(*TRAIN_ARGUMENTS, "optimizer.lr=1e-30", "dropout=false", "name=a")
    module, faces = (
        FaceModule.load_from_checkpoint("outputs/a"),
        load_test_dataset(synthetic=SyntheticConfig(5, 7)),
    )
    validated = set(read_csv(list_job_directories("a")[0] / "outcomes.csv").path)
    wrong = [
        module(torch.from_numpy(faces.load_input(row, 64))[None]).argmax() != faces.labels[row]
        for row, sample in enumerate(faces.samples)
        if sample.record.name not in validated
    ]
    assert read_epoch_metrics("a").train_error.iloc[-1] == pytest.approx(
        100 * sum(wrong) / len(wrong)
    )
