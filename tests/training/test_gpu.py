"""A GPU must give what the CPU gives, and what one writes the other must open."""

import pytest
import torch
from pytorch_lightning import Callback
from torch._dynamo.utils import counters

from faceprobe.runs.jobs import read_record
from tests.helpers import (
    SMALL_DATASET_OVERRIDES,
    TINY_OVERRIDES,
    list_job_directories,
    read_epoch_metrics,
    read_run_results,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]

TRAIN = "train", *TINY_OVERRIDES, "trainer.max_epochs=2", "batch_size=4"


def read_validation_losses(run):
    return read_epoch_metrics(run).val_loss.tolist()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("head", ["softmax", "rbf", "arcface"])
def test_every_head_learns_in_every_precision(run_cli, head, precision):
    settings = f"head={head}", f"trainer.precision={precision}", "trainer.max_epochs=8"
    run_cli("train", "experiment=smoke", "logger=csv", *settings, "name=a")
    scores = read_epoch_metrics("a")["map"]
    assert scores.iloc[-1] > scores.iloc[0] + 5
    assert (
        torch.cuda.get_device_name()
        in read_record(list_job_directories("a")[0]).provenance["hardware"]
    )


@pytest.mark.parametrize("frozen", ["null", "pool3"])
def test_the_loss_starts_as_on_the_cpu_and_a_checkpoint_moves_between_them(run_cli, frozen):
    command = *TRAIN, "trainer.precision=32-true", f"backbone.freeze_until={frozen}"
    for device in ("cpu", "cuda"):
        run_cli(*command, f"trainer.accelerator={device}", f"name={device}")
    assert read_validation_losses("cuda")[0] == pytest.approx(
        read_validation_losses("cpu")[0], rel=1e-2
    )
    assert (
        torch.cuda.get_device_name()
        not in read_record(list_job_directories("cpu")[0]).provenance["hardware"]
    )
    for device in ("cpu", "cuda"):
        scoring = (
            "checkpoint=outputs/cuda",
            "gpu_ranking=true",
            f"device={device}",
            f"name=on_{device}",
        )
        run_cli(
            "retrieve", *SMALL_DATASET_OVERRIDES, "descriptors=[35R,35AR]", "logger=csv", *scoring
        )
    assert read_run_results("on_cuda").value.tolist() == pytest.approx(
        read_run_results("on_cpu").value, abs=0.5
    )


def test_a_job_resumes_from_its_checkpoint_on_a_gpu_chosen_by_index(run_cli):
    run_cli(*TRAIN, "trainer.devices=[0]", "name=a")
    before = read_validation_losses("a")
    run_cli(*TRAIN, "trainer.devices=[0]", "trainer.max_epochs=4", "name=a")
    assert read_validation_losses("a")[:3] == before
    assert read_validation_losses("a")[4] < before[2]


def test_a_gpu_that_is_not_there_is_refused(run_cli):
    missing = f"cuda:{torch.cuda.device_count()}"
    assert (
        "cuda:0"
        in run_cli("retrieve", *TINY_OVERRIDES, f"device={missing}", expect_failure=True).err
    )


class SynchronizationGuard(Callback):
    """Makes CUDA raise at any synchronization in steps 5 to 7, which are warm and not logged."""

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 4 <= trainer.global_step < 7 else "default")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("head", ["softmax", "rbf", "adaface", "triplet"])
def test_a_cuda_graph_agrees_with_eager_steps_and_neither_synchronizes(run_cli, head):
    torch.compiler.reset()
    counters.clear()
    arguments = (
        *(*TRAIN, f"head={head}", "sampler=balanced", "sampler.images_per_person=2"),
        *("augment=flip", "split.train=6", "dropout=false", "trainer.precision=32-true"),
        *("backbone.freeze_until=pool4", "optimizer.lr=1e-4"),
        *("preload=true", "gpu_ranking=true", "spread_gpus=true", "trainer.log_every_n_steps=10"),
        f"callbacks.guard._target_={__name__}.SynchronizationGuard",
    )
    run_cli(*arguments, "compile=false", "name=eager")
    run_cli(*arguments, "compile=true", "name=compiled")
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)
    compiled, eager = (read_epoch_metrics(run).train_loss[1:] for run in ("compiled", "eager"))
    assert compiled.tolist() == pytest.approx(eager.tolist(), rel=2e-2)


def test_a_seed_repeats_exactly_with_deterministic_algorithms(run_cli):
    try:
        for name in "ab":
            run_cli(*TRAIN, "trainer.deterministic=true", "augment=flip", f"name={name}")
    finally:
        torch.use_deterministic_algorithms(False)
    assert read_run_results("a").equals(read_run_results("b"))
