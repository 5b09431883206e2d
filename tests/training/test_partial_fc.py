"""Partial FC, against the plain margin heads and a plain-loop update of the sampled rows."""

import os
from copy import deepcopy

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F

from faceprobe import FaceModule
from faceprobe.models.heads import partial_fc
from faceprobe.models.heads.margin import AdaFaceHead, ArcFaceHead, CosFaceHead, MarginHead
from faceprobe.training.sampled_updates import SampledUpdates
from tests.helpers import (
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_run_checkpoint,
    read_epoch_metrics,
    write_files,
)

CLASS_COUNT, FEATURE_COUNT = 11, 6  # Neither two nor three processes divide the classes evenly.
COMMAND = *TRAIN_ARGUMENTS, "head=cosface", "head.scale=16"
PARTS = """
import os
from pytorch_lightning import Callback
from faceprobe import MarginHead

class Quadratic(MarginHead):
    def __init__(self, features, classes):
        super().__init__(features, classes, margin=0.2, scale=16)

    def apply_margin(self, cosines):
        return cosines - self.margin * cosines**2

class OwnLoss(Quadratic):
    def loss(self, logits, labels):
        return 2 * super().loss(logits, labels)

class Interrupt(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1 and os.path.exists("interrupt"):
            raise RuntimeError("interrupted")
"""


class LearnedMarginHead(MarginHead):
    def __init__(self, features, classes):
        super().__init__(features, classes, margin=0, scale=16)
        self.learned_margin = nn.Parameter(torch.tensor(0.3))

    def apply_margin(self, cosines):
        return cosines - self.learned_margin * (1 + cosines)


def make_sampled_copy(head, sample_rate):
    sampled = deepcopy(head)
    sampled.sample_rate = sample_rate
    sampled.shard_centers(torch.device("cpu"))
    return sampled


def assert_equal_to_full_head(head_class, rank, world_size):
    """Compare one process's loss and gradients with those that it has under plain DDP."""
    torch.manual_seed(0)
    head, sizes = head_class(FEATURE_COUNT, CLASS_COUNT), [5, 3, 4][:world_size]
    batches = [3 * torch.randn(size, FEATURE_COUNT).requires_grad_() for size in sizes]
    # The last of three processes owns none of these classes.
    labels = [torch.randint(8, (size,)) for size in sizes]
    replicas = [deepcopy(head) for _ in sizes]
    losses = [
        replica.training_loss(*batch)
        for replica, *batch in zip(replicas, batches, labels, strict=True)
    ]
    expected = [
        torch.autograd.grad(loss, [batch, *replica.parameters()])
        for loss, batch, replica in zip(losses, batches, replicas, strict=True)
    ]

    sampled = make_sampled_copy(head, 1.0)
    embeddings = batches[rank].detach().requires_grad_()
    (loss := sampled.training_loss(embeddings, labels[rank])).backward()
    SampledUpdates(sampled).collect_gradients()
    center_gradient = torch.stack([gradients[1] for gradients in expected]).mean(0)
    torch.testing.assert_close(
        [loss, embeddings.grad, *(parameter.grad for parameter in sampled.parameters())],
        [
            losses[rank],
            expected[rank][0],
            center_gradient.tensor_split(world_size)[rank],
            *expected[rank][2:],
        ],
        rtol=1e-4,
        atol=1e-5,
    )

    all_embeddings, all_labels = torch.cat(batches).detach(), torch.cat(labels)
    logits = head(all_embeddings)
    torch.testing.assert_close(
        sampled.shard.classify(all_embeddings, all_labels, head.scale),
        (logits.argmax(1), F.cross_entropy(logits, all_labels, reduction="none")),
        rtol=1e-4,
        atol=1e-4,
    )
    assert torch.equal(sampled.state_dict()["centres"], head.centres[: 0 if rank else None])


def compare_on_processes(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for world_size in (2, 3):
        if rank < world_size:
            store = f"file://{directory}/store{world_size}"
            dist.init_process_group("gloo", store, rank=rank, world_size=world_size)
            for head_class in (ArcFaceHead, CosFaceHead, AdaFaceHead, LearnedMarginHead):
                assert_equal_to_full_head(head_class, rank, world_size)
            dist.destroy_process_group()


@pytest.mark.parametrize("head_class", [ArcFaceHead, CosFaceHead, AdaFaceHead, LearnedMarginHead])
def test_rate_one_equals_the_full_head(head_class, monkeypatch):
    monkeypatch.setattr(partial_fc, "_TILE_SHAPE", (2, 4))
    assert_equal_to_full_head(head_class, 0, 1)


@pytest.mark.slow
def test_rate_one_equals_the_full_head_on_two_and_three_processes(tmp_path):
    torch.multiprocessing.spawn(compare_on_processes, (tmp_path,), nprocs=3)


@pytest.mark.parametrize("batch_count", [1, 2])
def test_only_the_sampled_rows_and_their_momentum_change(batch_count):
    torch.manual_seed(0)
    head = make_sampled_copy(CosFaceHead(FEATURE_COUNT, 40, scale=8), 0.25)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    updates, centers = SampledUpdates(head), head.shard.centers.clone()
    momentum = torch.zeros_like(centers)
    for _ in range(6):
        centers.requires_grad_()
        sampled_indices = set()
        for _ in range(batch_count):
            embeddings, labels = torch.randn(4, FEATURE_COUNT), torch.randint(40, (4,))
            head.training_loss(embeddings, labels).backward()
            indices = head.shard.samples[0].indices.tolist()
            updates.collect_gradients()
            assert len(set(indices)) == 10
            sampled_indices |= set(indices)
            targets = torch.tensor([indices.index(label) for label in labels])
            cosines = F.normalize(embeddings) @ F.normalize(centers[indices]).T
            F.cross_entropy(8 * (cosines - 0.4 * F.one_hot(targets, 10)), targets).backward()
        updates.load_rows(optimizer)
        optimizer.step()
        updates.store_rows(optimizer)
        gradient, centers = centers.grad, centers.detach()
        for index in sampled_indices:
            momentum[index] = 0.9 * momentum[index] + gradient[index] + 0.01 * centers[index]
            centers[index] -= 0.1 * momentum[index]
        torch.testing.assert_close(head.shard.centers, centers, rtol=1e-4, atol=1e-5)


@pytest.fixture
def custom_parts(run_cli):
    files = {
        f"head/{name}.yaml": f"_target_: sampled_parts.{name}" for name in ("Quadratic", "OwnLoss")
    }
    files["callbacks/interrupt.yaml"] = "interrupt: {_target_: sampled_parts.Interrupt}"
    write_files("parts", files | {"sampled_parts.py": PARTS})
    return "--config-dir=parts"


@pytest.mark.parametrize(
    "overrides",
    ["head=adaface head.scale=16 optimizer=adamw", "head=Quadratic callbacks=early_stopping"],
)
def test_a_job_at_rate_one_equals_the_full_job(run_cli, custom_parts, overrides):
    command = (
        *TRAIN_ARGUMENTS,
        custom_parts,
        *overrides.split(),
        "dropout=false",
        "trainer.max_epochs=1",
    )
    run_cli(*command, "name=plain")
    run_cli(*command, "name=sampled", "head.sample_rate=1")
    expected, actual = read_epoch_metrics("plain"), read_epoch_metrics("sampled")
    columns = ["val_error", "val_loss", "train_loss", "train_error"]
    assert actual[columns].to_numpy() == pytest.approx(
        expected[columns].to_numpy(), rel=1e-3, nan_ok=True
    )
    for filename in ("last.ckpt", "best.ckpt"):
        centers = (
            load_run_checkpoint(run, filename)["state_dict"]["head.centres"]
            for run in ("plain", "sampled")
        )
        torch.testing.assert_close(*centers, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "device_count", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.charts])]
)
def test_a_checkpoint_resumes_exactly_and_trains_on_with_other_devices(
    run_cli, custom_parts, tmp_path, device_count
):
    command = (
        *(*COMMAND, custom_parts, "callbacks=interrupt", "checkpoints.every_seconds=0"),
        *("dataset.synthetic.people=13", "head.sample_rate=0.5", "trainer.gradient_clip_val=1"),
        f"trainer.devices={device_count}",
    )
    run_cli(*command, "name=uninterrupted")
    (tmp_path / "interrupt").touch()
    run_cli(*command, "name=resumed", expect_failure=True)
    (tmp_path / "interrupt").unlink()
    assert "Resuming" in "".join(run_cli(*command, "name=resumed"))
    assert read_epoch_metrics("resumed").equals(read_epoch_metrics("uninterrupted"))
    states = [load_run_checkpoint(run)["state_dict"] for run in ("resumed", "uninterrupted")]
    torch.testing.assert_close(*states, rtol=0, atol=0)

    (job,) = list_job_directories("resumed")
    assert FaceModule.load_from_checkpoint(job).head.centres.shape[0] == 13
    run_cli(*command, f"checkpoint={job}", "trainer.devices=1", "name=continued")
    initial, final = read_epoch_metrics("continued").iloc[0], read_epoch_metrics("resumed").iloc[-1]
    assert initial.val_loss == pytest.approx(final.val_loss, rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("head=softmax head.sample_rate=0.5", "head.sample_rate needs a margin head"),
        ("head=OwnLoss head.sample_rate=0.5", "overrides loss"),
        ("head=cosface head.sample_rate=0", "head.sample_rate"),
        ("head=cosface head.sample_rate=10", "head.sample_rate"),
    ],
)
def test_an_inapplicable_sample_rate_is_refused(run_cli, custom_parts, overrides, message):
    arguments = *TRAIN_ARGUMENTS, custom_parts, *overrides.split()
    assert message in run_cli(*arguments, expect_failure=True).err
