"""The training step compiles as one graph, equals the eager step, and never waits for a device."""

from collections import Counter
from itertools import zip_longest
from typing import ClassVar
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from pytorch_lightning import Callback
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode

from faceprobe import FaceModule
from faceprobe.commands.training_module import _should_compile
from faceprobe.data.trained_images import TrainedImages
from faceprobe.models.checkpoints import CheckpointMetadata
from faceprobe.models.components import ComponentSpec
from faceprobe.models.heads.base import build_head
from faceprobe.runs.gpu_slots import claim_gpu
from faceprobe.storage.catalog import Catalog
from faceprobe.training import device_cache, step
from tests.helpers import (
    TRAIN_ARGUMENTS,
    load_run_checkpoint,
    make_model_spec,
    read_epoch_metrics,
    read_run_results,
    write_files,
)

HEADS = sorted(Catalog().list_files("head"))
ACTIVATIONS = sorted(Catalog().list_files("activation").keys() - {"native"})
# Only the linear layers train, so this compiles in a fraction of the time.
SHORT_NETWORK = "backbone.freeze_until=pool5"


def load_component(group, name):
    return ComponentSpec.from_node(group, name, Catalog().read_config(group, name))


def get_head_overrides(head):
    return f"head={head}", "sampler=balanced", "sampler.images_per_person=2"


@pytest.fixture
def traced_graphs(monkeypatch):
    """Count the graphs that Dynamo captures, without generating code for them."""
    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(step.compute_step, fullgraph=True, dynamic=False, backend=counter)
    monkeypatch.setattr(step, "_get_compiled_step", lambda _: compiled)
    return counter


def trace_step(model, head_name):
    """Run one compiled step, which raises at a graph break."""
    backbone, labels = model.build(), torch.arange(4) // 2
    backbone.trains_batch_norm = True
    head = build_head(load_component("head", head_name), backbone.feature_count, 2)
    images = torch.randint(256, (4, backbone.size, backbone.size, 3), dtype=torch.uint8)
    if head.fits != "never":
        head.fit(torch.randn(4, backbone.feature_count), labels)
    metadata = CheckpointMetadata(model, {}, ["a", "b"], TrainedImages(), {}, False, {})
    step._get_compiled_step(False)(FaceModule(backbone, head, metadata).train(), images, labels)


@pytest.mark.parametrize(("activation", "head"), list(zip_longest(ACTIVATIONS, HEADS)))
@pytest.mark.slow
def test_every_activation_and_head_traces_as_one_graph(traced_graphs, activation, head):
    model = make_model_spec()
    if activation:
        model = model.with_activation(
            load_component("activation", activation), ["relu1_1", "relu7"]
        )
    trace_step(model, head)
    assert traced_graphs.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["iresnet", "mobilefacenet"])
def test_every_other_backbone_traces_as_one_graph(traced_graphs, request, backbone):
    if backbone == "mobilefacenet":
        request.getfixturevalue("shared_directory")
    trace_step(make_model_spec(backbone), "arcface")
    assert traced_graphs.frame_count == 1


@pytest.mark.slow
def test_a_sweep_traces_once_for_all_its_epochs_and_seeds(run_cli, traced_graphs):
    run_cli(*TRAIN_ARGUMENTS, "-m", "seed=0,1", "head=rbf", "compile=true", SHORT_NETWORK, "name=a")
    assert traced_graphs.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_compiled_and_eager_runs_agree(run_cli, head):
    torch.compiler.reset()
    counters.clear()
    arguments = *TRAIN_ARGUMENTS, *get_head_overrides(head), SHORT_NETWORK
    run_cli(*arguments, "compile=false", "name=eager")
    run_cli(*arguments, "compile=true", "name=compiled")
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})
    losses = (read_epoch_metrics(run).filter(like="loss") for run in ("compiled", "eager"))
    pd.testing.assert_frame_equal(*losses, rtol=1e-4)
    weights = (load_run_checkpoint(run)["state_dict"] for run in ("compiled", "eager"))
    is_trained = ("backbone", "head.linear")
    compiled, eager = ({k: v for k, v in s.items() if k.startswith(is_trained)} for s in weights)
    torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-5)


BRANCHING_SOURCE = """
    import faceprobe

    class Branching(faceprobe.FaceModule):
        def compute_loss(self, images, labels):
            loss = super().compute_loss(images, labels)
            return loss if loss > 0 else -loss

    class EpochDependent(faceprobe.FaceModule):
        def compute_loss(self, images, labels):
            return super().compute_loss(images, labels) * [1, 1][self.current_epoch]
"""


@pytest.mark.parametrize(
    ("name", "cause"), [("Branching", "Data-dependent branching"), ("EpochDependent", "changes")]
)
@pytest.mark.slow
def test_code_that_does_not_compile_runs_eagerly_and_says_so_once(
    run_cli, traced_graphs, name, cause
):
    write_files(".", {"branching.py": BRANCHING_SOURCE})
    module = f"module._target_=branching.{name}"
    output = run_cli(*TRAIN_ARGUMENTS, SHORT_NETWORK, module, "compile=true", "name=a")
    (line,) = [line for line in "".join(output).splitlines() if "eagerly" in line]
    assert cause in line
    run_cli(*TRAIN_ARGUMENTS, SHORT_NETWORK, "name=b")
    pd.testing.assert_frame_equal(read_epoch_metrics("a"), read_epoch_metrics("b"), rtol=1e-4)


class SynchronizationCounter(TorchFunctionMode, Callback):
    """Counts, by step, the calls that would make the host wait for a GPU's result.

    Every tensor is taken to be on the GPU, unless it derives only from the results of `cpu()`.
    """

    NAMES = frozenset({"item", "tolist", "numpy", "cpu", "nonzero", "unique", "masked_select"})
    NAMES |= {"__bool__", "__int__", "__float__", "__index__"}
    counts: ClassVar = Counter()
    step = None

    def __torch_function__(self, function, types, arguments=(), options=None):
        is_masking = function.__name__ == "__getitem__" and (
            getattr(arguments[1], "dtype", None) == torch.bool
        )
        marks = [hasattr(item, "is_on_host") for item in arguments if torch.is_tensor(item)]
        is_on_host = bool(marks) and all(marks)
        self.counts[self.step] += not is_on_host and (is_masking or function.__name__ in self.NAMES)
        result = function(*arguments, **options or {})
        if torch.is_tensor(result) and (is_on_host or function.__name__ == "cpu"):
            result.is_on_host = True
        return result

    def on_train_start(self, *_):
        self.counts.clear()
        self.__enter__()

    def on_train_batch_start(self, trainer, *_):
        self.step = trainer.global_step + 1

    def on_validation_start(self, *_):
        self.step = None

    def on_train_end(self, *_):
        self.__exit__(None, None, None)


@pytest.mark.parametrize("head", HEADS)
def test_only_logged_steps_synchronize(run_cli, head):
    run_cli(
        *(*TRAIN_ARGUMENTS, *get_head_overrides(head), "augment=flip", "preload=true"),
        f"callbacks.counter._target_={__name__}.SynchronizationCounter",
        *("trainer.max_epochs=1", "split.train=6", "trainer.log_every_n_steps=4"),
    )
    counts = SynchronizationCounter.counts
    # The epoch has eight steps. The count for a step includes the loading of the next batch.
    assert [counts[index] for index in (1, 2, 3, 5, 6, 7)] == [0] * 6
    assert counts[4] > 0


@pytest.mark.parametrize("overrides", [["augment=flip"], [SHORT_NETWORK, "head=rbf"]])
def test_batches_from_the_device_equal_the_hosts_and_a_sweep_uploads_once(
    run_cli, monkeypatch, overrides
):
    uploads, upload = [], device_cache._upload
    monkeypatch.setattr(device_cache, "_upload", lambda *a: uploads.append(a) or upload(*a))
    arguments = *TRAIN_ARGUMENTS, *overrides, "-m", "optimizer.lr=0.001,0.002"
    run_cli(*arguments, "preload=true", "name=device")
    assert len(uploads) == 2  # The labels and the inputs.
    run_cli(*arguments, "preload=false", "name=host")
    assert len(uploads) == 2
    assert read_run_results("device").equals(read_run_results("host"))


def test_parallel_jobs_claim_the_least_used_gpu(tmp_path):
    with claim_gpu(tmp_path, 2) as first:
        with claim_gpu(tmp_path, 2) as second, claim_gpu(tmp_path, 2) as third:
            assert (first, second, third) == (0, 1, 0)
        with claim_gpu(tmp_path, 2) as after_release:
            assert after_release == 1


@pytest.mark.parametrize(
    ("trainer", "job_count", "expected"),
    [
        ({}, 1, False),
        ({}, 2, True),
        ({"devices": [1]}, 2, True),
        ({"max_epochs": -1}, 1, True),
        ({"max_steps": 100}, 2, False),
        ({"devices": 2}, 2, False),
        ({"accelerator": "cpu"}, 2, False),
    ],
)
def test_auto_compiles_long_work_on_one_gpu(trainer, job_count, expected):
    trainer = {"accelerator": "cuda", "devices": 1, "max_epochs": 100} | trainer
    cfg = Mock(compile="auto", trainer=trainer, batch_size=16, context=Mock(job_count=job_count))
    assert _should_compile(cfg, image_count=1600) == expected
