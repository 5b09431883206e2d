"""`faceprobe pack` of data sets, checked with a plain reader of InsightFace's layout."""

import io
import json
import os
import signal
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
from benchmarks import packing
from filelock import FileLock
from PIL import Image

from faceprobe.data.packing.encoding import FaceEncoder
from faceprobe.data.sources.recordio import RecordIOReader
from faceprobe.data.sources.recordio_format import MAGIC, encode_record
from tests.data.insightface_readers import (
    decode_image,
    read_record,
    read_records,
    read_training_samples,
)
from tests.data.packed_sets import encode_image, make_samples, read_job_table, write_dataset
from tests.helpers import load_run_checkpoint, write_files

REC_PATH = Path("out/train.rec")
PACK = "pack", "-cd", "parts", "dataset=set", f"file={REC_PATH}", "image_size=64"
OUTPUT_FILENAMES = ["property", "train.idx", "train.lst", "train.names.json", "train.rec"]
KINDS = "folders", "manifest", "map_style", "recordio", "tar", "tar.gz"
LABELS = [7, 3, 7, 5, 3, 7, 5, 3, 9, 9, 5, 7]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("faceprobe.data.packing.chunks.CHUNK_IMAGE_COUNT", 4)
    monkeypatch.setattr("faceprobe.storage.digests.TIMESTAMP_RESOLUTION_SECONDS", 0)


@pytest.fixture
def encoder_calls(monkeypatch):
    """Return a list that grows with each encoded face. Its `limit`-th raises KeyboardInterrupt."""

    class Calls(list):
        limit = None

    def encode(self, pixels, original=b""):
        calls.append(pixels)
        if len(calls) == calls.limit:
            raise KeyboardInterrupt
        return original_encode(self, pixels, original)

    calls, original_encode = Calls(), FaceEncoder.encode
    monkeypatch.setattr(FaceEncoder, "encode", encode)
    monkeypatch.setattr("faceprobe.data.packing.chunks.map_in_threads", map)
    monkeypatch.setattr("faceprobe.data.packing.encoding.map_in_threads", map)
    return calls


def write_shard(path, members):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz" if str(path).endswith(".gz") else "w") as archive:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    write_files("parts", {"dataset/set.yaml": "layout: webdataset\nroot: set"})


def write_source(kind, samples):
    if kind.startswith("tar"):
        for start in range(0, len(samples), 4):
            members = [
                (f"{index:04}.{suffix}", content)
                for index, (label, image) in enumerate(samples[start : start + 4], start)
                for suffix, content in (("cls", b"%d\n" % label), ("jpg", image))
            ]
            write_shard(f"set/shard-{start}.{kind}", members)
        return
    write_dataset("folders" if kind == "manifest" else kind, samples)
    if kind == "manifest":
        rows = [f"p{label}/{index}.png,p{label}" for index, (label, _) in enumerate(samples)]
        write_files("set", {"list.csv": "\n".join(["path,identity", *rows])})
        write_files("parts", {"dataset/set.yaml": "layout: manifest\nroot: set/list.csv"})


def read_identities():
    return json.loads(REC_PATH.with_suffix(".names.json").read_text())["identities"]


def read_outputs():
    return {path.name: path.read_bytes() for path in REC_PATH.parent.iterdir()}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_dataset_is_packed_in_insightfaces_layout(kind, run_cli):
    write_source(kind, samples := make_samples(LABELS))
    run_cli(*PACK, "crop=none", "image_format=png")
    packed, identities = read_training_samples(REC_PATH), read_identities()
    has_names = kind in ("folders", "manifest")
    assert sorted(
        (identities[label], decode_image(image).tobytes()) for label, image in packed
    ) == (
        sorted((f"p{n}" if has_names else n, decode_image(image).tobytes()) for n, image in samples)
    )
    records = read_records(REC_PATH)
    assert records[0] == ((13, 17), b"")
    for label in range(4):
        expected_keys = [key for key, sample in enumerate(packed, 1) if sample[0] == label]
        assert list(range(*map(int, records[13 + label][0]))) == expected_keys
    assert sorted(read_outputs()) == OUTPUT_FILENAMES
    assert Path("out/property").read_text() == "4,64,64\n"
    reader = RecordIOReader(REC_PATH)
    assert [reader.read_encoded_sample(i)[::-1] for i in range(len(reader))] == packed
    assert reader.class_names == (identities if has_names else [])


def test_the_source_list_names_the_image_of_each_key(run_cli):
    write_source("map_style", samples := make_samples(LABELS))
    run_cli(*PACK, "image_format=png")
    records, lines = read_records(REC_PATH), Path("out/train.lst").read_text().splitlines()
    assert len(lines) == len(samples)
    for key, label, name in (line.split("\t") for line in lines):
        expected = decode_image(samples[int(name.removeprefix("item "))][1])
        assert records[int(key)][0] == int(label)
        assert np.array_equal(decode_image(records[int(key)][1]), expected)


def test_a_payload_is_split_only_at_aligned_magic_numbers():
    rng = np.random.default_rng(0)
    for _ in range(200):
        image = b"".join([MAGIC, b"x", b"four"][index] for index in rng.integers(3, size=6))
        frames = encode_record([5], image)
        assert read_record(frames, 0) == (5, image)
        assert frames == packing.encode_record([5], image)


def test_a_set_whose_size_float32_would_round_has_no_header(run_cli, monkeypatch):
    monkeypatch.setattr("faceprobe.data.packing.recordio_writer.MAX_EXACT_LABEL", 10)
    write_source("tar", make_samples(LABELS))
    run_cli(*PACK)
    assert list(read_records(REC_PATH)) == list(range(12))
    assert len(read_training_samples(REC_PATH)) == len(RecordIOReader(REC_PATH)) == 12


@pytest.mark.parametrize("kind", ["folders", "recordio", "tar"])
def test_a_jpeg_of_the_right_size_is_copied_unless_a_quality_is_set(kind, run_cli):
    write_source(kind, samples := make_samples(LABELS, image_format="JPEG"))
    originals = {image for _, image in samples}
    run_cli(*PACK, "crop=none")
    assert {image for _, image in read_training_samples(REC_PATH)} == originals
    run_cli(*PACK, "crop=none", "jpeg_quality=20", "overwrite=true")
    assert max(len(image) for _, image in read_training_samples(REC_PATH)) < min(
        map(len, originals)
    )


def test_colors_keep_their_order(run_cli):
    Image.new("RGB", (50, 70), (200, 90, 20)).save(buffer := io.BytesIO(), "PNG")
    write_source("tar", [(0, buffer.getvalue())])
    run_cli(*PACK)
    pixels = decode_image(read_training_samples(REC_PATH)[0][1])
    assert pixels.shape == (64, 64, 3)
    assert np.allclose(pixels, (200, 90, 20), atol=3)


@pytest.mark.slow
def test_training_uses_the_stored_names(run_cli):
    write_source("folders", make_samples(LABELS))
    run_cli(*PACK, "crop=none")
    options = "backbone=vgg_mini", "logger=csv", "trainer.max_steps=1", "batch_size=4", "name=a"
    run_cli("train", "dataset=recordio", "dataset.root=out", *options)
    assert "['p3', 'p5', 'p7', 'p9']" in str(load_run_checkpoint("a")["faceprobe"])


def test_names_that_belong_to_another_file_are_ignored(run_cli):
    write_source("folders", make_samples(LABELS))
    run_cli(*PACK, "crop=none")
    write_dataset("recordio", make_samples([0, 1]), "out")
    assert RecordIOReader(REC_PATH).class_names == []


def test_excluded_images_are_listed_and_their_labels_leave_no_gap(run_cli):
    write_source("folders", [*make_samples(LABELS), (1, b"broken"), (3, encode_image(1))])
    run_cli(*PACK, "crop=none", "name=a")
    reasons = dict(read_job_table("a", "left_out.csv").to_numpy())
    assert "not an image" in reasons.pop("p1/12.png")
    assert [reason[:12] for reason in reasons.values()] == ["duplicate of"]
    assert {label for label, _ in read_training_samples(REC_PATH)} == {0, 1, 2, 3}


def test_too_many_excluded_images_leave_no_file_but_keep_the_work(run_cli, encoder_calls):
    write_source("tar", [*make_samples([0, 0, 1]), (1, b"broken"), (1, b"")])
    assert "dataset.max_left_out" in run_cli(*PACK, expect_failure=True).err
    assert not REC_PATH.exists()
    run_cli(*PACK, "dataset.max_left_out=0.5")
    assert len(read_training_samples(REC_PATH)) == len(encoder_calls) == 3


def test_only_the_training_split_of_a_manifest_is_packed(run_cli):
    write_source("manifest", make_samples(LABELS))
    header, *rows = Path("set/list.csv").read_text().splitlines()
    rows = [f"{row},{'train' if index < 8 else 'test'}" for index, row in enumerate(rows)]
    write_files("set", {"list.csv": "\n".join([f"{header},split", *rows])})
    run_cli(*PACK, "crop=none")
    run_cli(*PACK, "crop=none", "file=out/test.rec", "splits=[test]")
    assert [len(read_training_samples(f"out/{name}.rec")) for name in ("train", "test")] == [8, 4]


@pytest.mark.parametrize("is_repacked", [False, True])
def test_disjoint_from_excludes_whole_identities(is_repacked, run_cli):
    write_source("folders", make_samples(LABELS))
    rows = ["set/p3/1.png,set/p3/4.png,1", "set/p3/1.png,set/p9/8.png,0"] * 2
    write_files(".", {"pairs.csv": "\n".join(["path1,path2,same", *rows])})
    if is_repacked:
        run_cli(*PACK, "crop=none", "file=all/train.rec")
        write_files("parts", {"dataset/set.yaml": "layout: recordio\nroot: all"})
    run_cli(*PACK, "crop=none", "disjoint_from=pairs.csv", "name=a")
    assert read_identities() == ["p5", "p7"]
    assert len(read_job_table("a", "left_out.csv")) == 5


def test_samples_of_a_shard_that_lack_a_part_are_listed(run_cli):
    image = encode_image(0)
    members = [("a/1.jpg", image), ("a/._1.jpg", b"x"), ("a/1.json", b"{}"), ("a/1.cls", b"Ann")]
    members += [("2.jpg", image), ("3.cls", b"1"), ("4.cls", b"-1"), ("4.png", image)]
    write_shard("set/a.tar", [*members, ("README", b"text")])
    run_cli(*PACK, "dataset.max_left_out=1", "name=a")
    assert read_identities() == ["Ann"]
    paths = read_job_table("a", "left_out.csv").path.tolist()
    assert paths == ["a.tar:2", "a.tar:3", "a.tar:4", "a.tar:README"]


@pytest.mark.parametrize(
    ("kind", "size"), [("tar", 0), ("tar", 1024), ("tar", 1100), ("tar", 1600), ("tar.gz", -4)]
)
def test_a_truncated_shard_is_refused(kind, size, run_cli):
    write_source(kind, make_samples(LABELS))
    (path := Path(f"set/shard-4.{kind}")).write_bytes(path.read_bytes()[:size])
    assert f"{path} is truncated" in run_cli(*PACK, expect_failure=True).err
    assert not REC_PATH.exists()


@pytest.mark.parametrize("filename", OUTPUT_FILENAMES)
def test_an_existing_file_is_replaced_only_on_request(filename, run_cli):
    write_source("tar", make_samples(LABELS))
    write_files("out", {filename: "mine"})
    assert "overwrite=true" in run_cli(*PACK, expect_failure=True).err
    assert read_outputs() == {filename: b"mine"}
    run_cli(*PACK, "overwrite=true")
    assert b"mine" not in read_outputs().values()


@pytest.mark.parametrize("kind", ["folders", "recordio", "tar.gz"])
def test_a_repeat_skips_the_finished_chunks_and_writes_the_same_files(kind, run_cli, encoder_calls):
    write_source(kind, make_samples(LABELS))
    encoder_calls.limit = 11
    run_cli(*PACK, "crop=none", expect_failure=True)
    assert [path.name for path in Path("out").iterdir()] == [".train.rec.partial"]
    run_cli(*PACK, "crop=none")
    assert len(encoder_calls) <= 11 + 4
    resumed = read_outputs()
    run_cli(*PACK, "crop=none", "overwrite=true")
    assert resumed == read_outputs()


@pytest.mark.parametrize("kind", ["folders", "map_style", "recordio", "tar"])
@pytest.mark.parametrize("changed", ["images", "settings"])
def test_a_repeat_after_a_change_uses_no_stale_chunk(kind, changed, run_cli, encoder_calls):
    write_source(kind, make_samples(LABELS))
    encoder_calls.limit = 11
    run_cli(*PACK, "crop=none", expect_failure=True)
    if changed == "images":
        write_source(kind, make_samples(LABELS, first_seed=100))
    run_cli(*PACK, "crop=none", *["image_format=png"] * (changed == "settings"))
    assert len(encoder_calls) == 11 + 12
    assert len(read_training_samples(REC_PATH)) == 12


def test_a_repeat_completes_an_interrupted_commit(run_cli, monkeypatch, encoder_calls):
    def interrupt(*_):
        raise KeyboardInterrupt

    write_source("tar", make_samples(LABELS))
    with monkeypatch.context() as patch:
        patch.setattr("faceprobe.data.packing.recordio_writer.format_identity_names", interrupt)
        run_cli(*PACK, expect_failure=True)
    assert Path("out/train.idx").exists()
    assert not REC_PATH.exists()
    run_cli(*PACK)
    assert len(RecordIOReader(REC_PATH)) == len(encoder_calls) == 12


@pytest.mark.slow
def test_a_killed_process_leaves_no_file_and_is_resumed(run_cli, run_cli_subprocess):
    source = """
        import os, time
        import numpy as np

        class Stalling:
            source_paths = "parts/dataset"
            def __len__(self):
                return 20_100
            def __getitem__(self, index):
                if index == 20_050 and not os.path.exists("stalled"):
                    open("stalled", "w").close()
                    time.sleep(100)
                return np.full((16, 16), index % 256, np.uint8), index // 100
    """
    write_files("parts", {"stalling.py": source, "dataset/set.yaml": "_target_: stalling.Stalling"})
    time.sleep(2)  # A file that is newer than this has no signature.
    arguments = *PACK[:-1], "image_size=16"
    process = run_cli_subprocess(*arguments, wait=False)
    while not Path("stalled").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    os.kill(process.pid, signal.SIGKILL)
    process.communicate()
    assert not REC_PATH.exists()
    assert "Resuming after 20,000 images" in run_cli_subprocess(*arguments)
    labels = [label for label, _ in read_training_samples(REC_PATH)]
    assert labels == [index // 100 for index in range(20_100)]


def test_a_second_writer_is_refused(run_cli):
    write_source("tar", make_samples(LABELS))
    with FileLock("out/.train.rec.partial/lock"):
        assert "Another process" in run_cli(*PACK, expect_failure=True).err


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("tar", "file=null", "needs file=DIR/train.rec"),
        ("tar", "file=out.zip", "not file=out.zip"),
        ("tar", "pairs=lfw", "does not end in .bin"),
        ("tar", "image_format=png jpeg_quality=50", "jpeg_quality"),
        ("tar", "dataset.duplicates=keep", "does not consist of image files"),
        ("tar", "+illumination=tan_triggs", "takes no illumination"),
        ("tar", "-m jpeg_quality=50,60", "would all write"),
        ("tar", "disjoint_from=lfw.bin", "has no names"),
        ("folders", "splits=[test]", "no predefined splits"),
        ("folders", "file=a.bin disjoint_from=lfw", "has every pair"),
        ("recordio", "file=set/train.rec overwrite=true", "is being read"),
    ],
)
def test_invalid_settings_are_refused(kind, arguments, message, run_cli):
    write_source(kind, make_samples(LABELS))
    assert message in "".join(run_cli(*PACK, *arguments.split(), expect_failure=True))
    assert not list(REC_PATH.parent.glob("*"))


def test_other_commands_refer_shards_to_pack(run_cli):
    write_source("tar", make_samples(LABELS))
    assert "faceprobe pack" in run_cli("inspect", *PACK[1:4], expect_failure=True).err
