import io
import pickle
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from benchmarks.packing import MAGIC, encode_record, write_records, write_set
from PIL import Image

from faceprobe import UserError
from faceprobe.data.images import UnreadableImageError, read_photo
from faceprobe.data.sources.packed_pairs import read_verification_bin
from faceprobe.data.sources.recordio import RecordIOReader
from faceprobe.data.sources.synthetic import render_face
from faceprobe.runs.results import read_csv
from tests.helpers import (
    TRAIN_ARGUMENTS,
    list_job_directories,
    load_run_checkpoint,
    read_epoch_metrics,
    read_mean_score,
    write_files,
)

ONE_EPOCH_ARGUMENTS = [
    *(argument for argument in TRAIN_ARGUMENTS if "dataset" not in argument),
    "trainer.max_epochs=1",
    "batch_size=8",
]
RECORDIO_OVERRIDES = "dataset=recordio", "dataset.root=set"
CUSTOM_DATASET_SOURCE = """
    import torch
    from faceprobe.data.sources.synthetic import render_face

    class Rendered(torch.utils.data.Dataset):
        def __init__(self, identity_count, download=False):
            assert not download
            self.targets = [f"p{index // 10}" for index in range(10 * identity_count)]
        def __len__(self):
            return len(self.targets)
        def __getitem__(self, index):
            if index == 0:
                raise OSError("image file is truncated")
            face = torch.tensor(render_face(0, index // 10, index)).permute(2, 0, 1)
            return face.roll(int(torch.randint(5, ())), 2), self.targets[index]
"""


@cache
def encode_face(identity, index, image_format="JPEG", seed=0):
    buffer = io.BytesIO()
    Image.fromarray(render_face(seed, identity, index)).save(buffer, image_format)
    return buffer.getvalue()


def encode_samples(identity_count, images_per_identity):
    return [
        (identity, encode_face(identity, index))
        for identity in range(identity_count)
        for index in range(images_per_identity)
    ]


def write_small_recordio(directory):
    return write_set(directory, encode_samples(2, 3), 6, 2)


def write_bin(path, convert_image=bytes, protocol=4, convert_labels=list):
    images, is_genuine = [], [index % 2 == 1 for index in range(20)]
    for index in range(20):
        first, second = index % 5, (index if is_genuine[index] else index + 1) % 5
        images += [encode_face(first, index, seed=1), encode_face(second, index + 20, seed=1)]
    content = list(map(convert_image, images)), convert_labels(is_genuine)
    Path(path).write_bytes(pickle.dumps(content, protocol))
    return images, is_genuine


def test_recordio_reads_unordered_multilabel_and_multipart_records(tmp_path):
    jpeg, png = encode_face(0, 0), encode_face(1, 0, "PNG")
    with_magic = png + bytes(-len(png) % 4) + MAGIC + b"abcd" + MAGIC
    records = [
        (2, encode_record([1, 9], with_magic)),
        (0, encode_record([2], jpeg)),
        (1, encode_record([0], png)),
    ]
    reader = RecordIOReader(write_records(tmp_path, records))
    for index, content in enumerate((jpeg, png, png)):
        pixels, label = reader.read_sample(index)
        assert label == [2, 0, 1][index]
        assert np.abs(pixels - read_photo(content).pixels.astype(int)).max() <= 1
    assert reader._read_record(0)[1] == with_magic


@pytest.mark.parametrize("filename", ["train.rec", "train.idx"])
def test_recordio_truncated_at_any_length_is_rejected(tmp_path, filename):
    path = write_small_recordio(tmp_path) / filename
    content = path.read_bytes()
    for length in np.linspace(0, len(content) - 2, 40).astype(int):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=" is truncated"):
            RecordIOReader(tmp_path)


def test_corrupt_record_does_not_affect_other_records(tmp_path):
    path, rng = write_small_recordio(tmp_path) / "train.rec", np.random.default_rng(0)
    content, start = path.read_bytes(), RecordIOReader(tmp_path).offsets[1]
    for offset in range(start, start + 60):
        path.write_bytes(content[:offset] + rng.bytes(2) + content[offset + 2 :])
        reader = RecordIOReader(tmp_path)
        assert [reader.read_sample(index)[1] for index in (0, 2, 5)] == [0, 0, 1]
        with suppress(UnreadableImageError):
            assert reader.read_sample(1)[1] >= 0


def test_recordio_training_skips_a_corrupt_record_and_verifies_pairs(run_cli):
    samples = encode_samples(4, 10)
    samples[7] = 0, samples[7][1][:500]
    write_set(Path("set"), samples, 40, 4)
    write_bin("lfw.bin")
    arguments = *ONE_EPOCH_ARGUMENTS, *RECORDIO_OVERRIDES
    sweep = "-m", "head=cosface,adaface", "seed=0,1", "pairs=lfw.bin", "augment=flip"
    output = run_cli(*arguments, *sweep, "name=a").out
    assert "LFW accuracy" in output
    assert "(2 seeds, 10 folds" in output
    job_directory = list_job_directories("a")[0]
    assert len(read_csv(job_directory / "outcomes.csv").query("epoch == 1")) == 2 + 20
    assert read_csv(job_directory / "left_out.csv").path.tolist() == ["train.rec:8"]

    run_cli("verify", f"checkpoint={job_directory}", "pairs=lfw.bin", "logger=csv", "name=v")
    last_epoch = read_epoch_metrics("a").iloc[-1]
    for metric in ("accuracy", "auc"):
        assert read_mean_score("v", metric) == pytest.approx(last_epoch[f"lfw/{metric}"])

    assert "train.rec:8" in run_cli("inspect", *RECORDIO_OVERRIDES).out
    error = run_cli("retrieve", *RECORDIO_OVERRIDES, "backbone=vgg_mini", expect_failure=True).err
    assert "only for train and inspect" in error
    for override in ("split.train=3", "split.train=0.5", "split.held_out=0.5"):
        error = run_cli(*arguments, override, expect_failure=True).err
        assert "only split.seed, split.test and split.train=all apply" in error


def test_custom_map_style_dataset_trains(run_cli):
    target = "custom_faces.Rendered"
    write_files(".", {"custom_faces.py": CUSTOM_DATASET_SOURCE})
    write_files("custom", {"dataset/rendered.yaml": f"_target_: {target}\nidentity_count: 3"})
    overrides = "dataset=rendered", "head=triplet", "sampler=balanced", "name=a"
    arguments = *ONE_EPOCH_ARGUMENTS, "-cd", "custom", *overrides
    run_cli(*arguments)
    excluded = read_csv(list_job_directories("a")[0] / "left_out.csv").to_numpy().tolist()
    assert excluded[0] == ["item 0", "cannot be read: image file is truncated"]
    assert load_run_checkpoint("a")["faceprobe"]["identities"] == ["p0", "p1", "p2"]
    assert "train-rendered-" in list_job_directories("a")[0].name
    assert "Already finished" in run_cli(*arguments).out
    assert "Raise batch_size to 8" in run_cli(*arguments, "batch_size=4", expect_failure=True).err
    assert "Add sampler=balanced" in run_cli(*arguments, "sampler=shuffle", expect_failure=True).err
    overrides = f"dataset._target_={target}", "++dataset={identity_count:2}", "name=b"
    run_cli(*ONE_EPOCH_ARGUMENTS, *overrides)
    assert "train-Rendered-" in list_job_directories("b")[0].name


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "convert_labels", [list, np.array, np.int64, lambda labels: list(np.array(labels))]
)
@pytest.mark.parametrize("convert_image", [bytes, lambda content: np.frombuffer(content, np.uint8)])
def test_bin_is_read_in_every_pickle_variant(tmp_path, convert_image, convert_labels, protocol):
    expected = write_bin(tmp_path / "a.bin", convert_image, protocol, convert_labels)
    images, is_genuine = read_verification_bin(tmp_path / "a.bin")
    assert (images, is_genuine.tolist()) == expected


def test_code_in_a_bin_is_not_executed(tmp_path):
    class TouchOnLoad:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    (tmp_path / "a.bin").write_bytes(pickle.dumps(([TouchOnLoad()], [True])))
    with pytest.raises(UserError, match="was not loaded"):
        read_verification_bin(tmp_path / "a.bin")
    assert not (tmp_path / "executed").exists()


def test_real_bin_is_read(shared_directory):
    images, is_genuine = read_verification_bin(shared_directory / "reference/small_lfw.bin")
    assert {read_photo(image).pixels.shape for image in images} == {(112, 112, 3)}
    assert (len(images), is_genuine.tolist()) == (20, [True] * 10)
