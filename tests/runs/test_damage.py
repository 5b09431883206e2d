"""A corrupt file gives the correct result or an error that names it, never a different result."""

import errno
import os
import random
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

import faceprobe
from faceprobe import Gallery, UserError
from faceprobe.reporting.comparison_config import ComparisonConfig
from faceprobe.reporting.report import write_report
from faceprobe.storage.cache import Cache
from tests.helpers import (
    TINY_OVERRIDES,
    TRAIN_ARGUMENTS,
    list_job_directories,
    make_image_directory,
    read_run_results,
)

ROUND_COUNT = int(os.environ.get("DAMAGE_ROUNDS", 12))
FROZEN_TRAIN_ARGUMENTS = [*TRAIN_ARGUMENTS, "backbone.freeze_until=pool5", "name=a"]
CACHED_RETRIEVE_OVERRIDES = [*TINY_OVERRIDES, "descriptors=[35R,30R,pixels]", "cache_dir=cache"]


def corrupt_file(path, rng):
    """Empty the file, truncate it, or overwrite a range with zeros."""
    content = path.read_bytes()
    start = rng.randrange(len(content))
    size = min(rng.choice([8, 64, 512, 4096]), len(content) - start)
    zeroed = content[:start] + bytes(size) + content[start + size :]
    path.write_bytes(rng.choice([b"", content[:start], zeroed, zeroed, zeroed]))


def iter_corruptions(path, round_count=ROUND_COUNT):
    """Yield while the file is corrupt, once for each distinct corruption, and then restore it."""
    original, rng, checksums = path.read_bytes(), random.Random(path.name), set()
    for _ in range(round_count):
        corrupt_file(path, rng)
        if (checksum := hash(path.read_bytes())) not in checksums:
            checksums.add(checksum)
            yield
        path.write_bytes(original)


@pytest.fixture(scope="module")
def artifact_directory(tmp_path_factory):
    """Contains a train job, a retrieve job, an ONNX file and a gallery."""
    root = tmp_path_factory.mktemp("artifacts")
    output_overrides = [f"output_dir={root}/outputs", "logger=csv"]
    faceprobe.run("train", [*FROZEN_TRAIN_ARGUMENTS[1:], *output_overrides])
    retrieve_overrides = [*TINY_OVERRIDES, "descriptors=[35R,35AR]", "name=a"]
    faceprobe.run("retrieve", [*retrieve_overrides, *output_overrides])
    model_overrides = [f"checkpoint={root}/outputs/a", *output_overrides, "name=b"]
    faceprobe.run("export", [*model_overrides, f"file={root}/m.onnx"])
    photos = make_image_directory(root / "photos", images_per_identity=9)
    index_overrides = [f"gallery={root}/g.db", f"dataset.root={photos}", "crop=none"]
    faceprobe.run("index", [*model_overrides, *index_overrides])
    return root


@pytest.mark.parametrize(
    "pattern", ["outputs/a/*/last.ckpt", "outputs/a/*/best.ckpt", "m.onnx", "g.db"]
)
@pytest.mark.slow
def test_corrupt_model_or_gallery_gives_the_same_output_or_an_error(artifact_directory, pattern):
    (path,) = artifact_directory.glob(pattern)
    photo, is_gallery = artifact_directory / "photos/ann/0.png", path.suffix == ".db"

    def compute_output():
        if is_gallery:
            return Gallery(path).search(photo, k=99)
        return faceprobe.load(path).embed(photo).tolist()

    expected, messages = compute_output(), []
    for _ in iter_corruptions(path, ROUND_COUNT * (8 if is_gallery else 1)):
        try:
            assert compute_output() == expected
        except UserError as error:
            messages.append(str(error))
    assert messages
    assert all(path.name in message for message in messages)


@pytest.mark.parametrize("filename", ["job.json", "results.csv", "queries.csv"])
def test_report_names_a_corrupt_job_and_includes_the_others(artifact_directory, filename):
    run_directory = artifact_directory / "outputs/a"
    (path,) = run_directory.glob(f"retrieve*/{filename}")
    train_table, _ = write_report(run_directory, ComparisonConfig()).score_tables
    for _ in iter_corruptions(path):
        report = write_report(run_directory, ComparisonConfig())
        assert report.score_tables == [train_table]
        assert str(path) in report.notes[0]


@pytest.mark.parametrize(
    "filename", ["job.json", "results.csv", "epochs.csv", "last.ckpt", "best.ckpt"]
)
def test_repeated_command_reruns_a_corrupt_job(run_cli, artifact_directory, filename):
    (job_directory,) = artifact_directory.glob("outputs/a/train*")
    shutil.copytree(job_directory, Path("outputs/a", job_directory.name))
    expected, path = read_run_results("a"), list_job_directories("a")[0] / filename
    corrupt_file(path, random.Random(filename))
    output = run_cli(*FROZEN_TRAIN_ARGUMENTS).out
    assert str(path) in output
    assert "Already finished" not in output
    assert read_run_results("a").equals(expected)
    faceprobe.load("outputs/a")


def test_missing_results_and_an_empty_failure_record_block_no_command(run_cli):
    overrides = "descriptors=pixels", "illumination=none,tan_triggs", "name=a"
    arguments = "retrieve", "-m", *TINY_OVERRIDES, *overrides
    run_cli(*arguments)
    (list_job_directories("a")[0] / "results.csv").unlink()
    Path("outputs/a/failures").mkdir()
    Path("outputs/a/failures/x.json").touch()
    assert "results.csv is missing" in run_cli("report", "runs=outputs").out
    assert "x.json" in Path("outputs/report.html").read_text()
    assert run_cli(*arguments).out.count("Already finished") == 1


def run_retrieve(*overrides):
    return faceprobe.run("retrieve", [*CACHED_RETRIEVE_OVERRIDES, *overrides]).results


def measure_cache_bytes():
    return sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def reference_retrieval(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    with chdir(directory):
        return run_retrieve(), directory / "cache"


@pytest.fixture
def expected_results(reference_retrieval, tmp_path, monkeypatch):
    """Also changes to a directory that has a copy of the cache that these results filled."""
    results, cache_directory = reference_retrieval
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cache_directory, "cache")
    return results


def test_corrupt_cache_entries_do_not_change_results(expected_results):
    for seed in range(ROUND_COUNT // 4):
        rng = random.Random(seed)
        # An entry that the run does not read stays empty from an earlier round.
        paths = [path for path in sorted(Path("cache").glob("*/??/*")) if path.stat().st_size]
        assert paths
        for path in paths:
            corrupt_file(path, rng)
        assert run_retrieve().equals(expected_results)


def test_cache_limit_holds_after_every_write(expected_results, monkeypatch):
    run_retrieve("cache_limit_gb=0.001")  # Every read is a hit, so nothing is written.
    assert measure_cache_bytes() <= 1e6
    shutil.rmtree("cache")
    sizes, write_entry = [], Cache._write_entry

    def write_and_measure(*arguments):
        write_entry(*arguments)
        sizes.append(measure_cache_bytes())

    monkeypatch.setattr(Cache, "_write_entry", write_and_measure)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert run_retrieve("cache_limit_gb=0.0002").equals(expected_results)
    assert 1e5 < max(*sizes, measure_cache_bytes()) <= 2e5


def test_cache_may_be_deleted_during_a_write(expected_results, monkeypatch):
    shutil.rmtree("cache")
    rng, replace = random.Random(0), Path.replace

    def delete_cache_and_replace(source, target):
        if "cache" in source.parts and (target.suffix == ".matrix" or rng.random() < 0.2):
            shutil.rmtree("cache", ignore_errors=True)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", delete_cache_and_replace)
    assert run_retrieve().equals(expected_results)


def test_read_only_cache_serves_hits_and_logs_a_failed_write(expected_results, monkeypatch, caplog):
    def make_read_only(method):
        def call_outside_cache(path, *arguments, **options):
            if "cache" in path.parts:
                raise OSError(errno.EROFS, "Read-only file system", str(path))
            return method(path, *arguments, **options)

        return call_outside_cache

    for name in ("mkdir", "unlink", "write_bytes"):  # File permissions would not stop root.
        monkeypatch.setattr(Path, name, make_read_only(getattr(Path, name)))
    assert run_retrieve().equals(expected_results)
    run_retrieve("descriptors=35AR")
    assert "(Read-only file system). It is not cached" in caplog.text


def test_oversized_rbf_head_is_rejected_before_any_image_is_read(run_cli):
    size_overrides = "dataset.synthetic.people=10000", "dataset.synthetic.images_per_person=2"
    arguments = *TRAIN_ARGUMENTS, *size_overrides, "head=rbf", "cache_dir=cache"
    error = run_cli(*arguments, expect_failure=True).err
    assert "10,000 training images times 10,000 RBF centres are above the limit" in error
    assert not Path("cache").exists()


def test_corrupt_default_weights_are_named(run_cli, shared_directory):
    Path("models").mkdir()
    content = (shared_directory / "models/mobilefacenet.pt").read_bytes()
    Path("models/mobilefacenet.pt").write_bytes(content[:99_000] + bytes(99) + content[99_099:])
    error = run_cli("export", "backbone=mobilefacenet", "model_dir=models", expect_failure=True).err
    assert "mobilefacenet.pt is damaged" in error
