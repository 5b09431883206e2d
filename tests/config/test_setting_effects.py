"""Changing any one setting of any command changes the job's behaviour, or is refused by name.

Behaviour is what a job computes and where it writes. Its recorded settings, its hash and the
columns that repeat its overrides are not compared, because an ignored setting changes them too.
"""

import hashlib
import json
import re
import shutil
from contextlib import chdir, nullcontext
from fnmatch import fnmatch
from functools import cache
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from hydra.types import RunMode

import faceprobe
from faceprobe.commands.launcher import resolve_base_config
from faceprobe.commands.registry import import_command, list_commands
from faceprobe.commands.retrieve import RetrieveConfig
from faceprobe.config.composition import Invocation, compose_base_config, open_hydra
from faceprobe.errors import UserError
from faceprobe.inference.embedder import build_inference_network
from faceprobe.matching.rbf import fit_rbf
from faceprobe.models.components import open_catalog
from tests.config.setting_cases import (
    ACCEPTED_UNREAD,
    BASELINES,
    CASES,
    COMMAND_CASES,
    TESTED_ELSEWHERE,
    VARIANTS,
    Case,
)
from tests.helpers import make_image_directory, write_files

pytestmark = pytest.mark.slow

PARTS_SOURCE = """
    import numpy as np
    from pytorch_lightning.loggers import CSVLogger
    from torch import nn

    from faceprobe import EvaluationProtocol, FaceModule, MetricSpec, ResultSpec

    def build_network():
        return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten())

    class Spread(EvaluationProtocol):
        result_spec = ResultSpec("Spread", [MetricSpec("spread", "minimize", "Spread", unit=None)])
        factor = 1

        def compute_scores(self, inputs, embeddings):
            scores = {
                item.method: {"spread": self.factor * np.std(item.vectors, axis=1)}
                for item in embeddings
            }
            return self.average_image_scores(inputs.faces, scores)

    class DoubledSpread(Spread):
        factor = 2

    class DoubledLoss(FaceModule):
        def compute_loss(self, *arguments):
            return 2 * super().compute_loss(*arguments)

    class ImageLogger(CSVLogger):
        def __init__(self, save_dir):
            super().__init__(save_dir)

        def log_image(self, key, images):
            open(f"{self.save_dir}/logged_images.txt", "w").close()
"""
IDENTITIES = "ann", "bob", "cy", "di"
JOB_DIRECTORY_PATTERN = re.compile(r"[\w.+-]+-seed\d+-[0-9a-f]{10}")
RUN_NAME_PATTERN = re.compile(r"\d{8}-\d{6}-[a-z]+-[0-9a-f]{6}")
IGNORED_NAMES = {"config.yaml", "job.json", "source", "hparams.yaml", "metrics.csv", ".locks"}


class SpyCalled(BaseException):
    """Ends a job at the observed call. No handler of errors catches it."""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Return a directory with the data, a checkpoint, a gallery and a sweep that the cases name."""
    root = tmp_path_factory.mktemp("settings")
    with chdir(root):
        photos = make_image_directory(Path("photos"), IDENTITIES, 6)
        make_image_directory(Path("data/folder"), IDENTITIES[::-1], 6)
        paths = sorted(photos.glob("*/*.png"))
        shutil.copy(photos / "ann/0.png", photos / "ann/copy.png")
        (photos / "bob/broken.png").write_text("not an image")
        rows = [(p, p.parent.name, "train" if p.stem < "3" else "test") for p in paths]
        pd.DataFrame(rows, columns=["path", "identity", "split"]).to_csv("split.csv", index=False)
        names = [path.relative_to(photos) for path in [*paths[::2], photos / "bob/broken.png"]]
        rows = [(a, b, int(a.parent == b.parent)) for a, b in combinations(names, 2)]
        pairs = pd.DataFrame(rows, columns=["path1", "path2", "same"])
        pairs.to_csv("pairs.csv", index=False)
        pairs.iloc[:4].to_csv("four_pairs.csv", index=False)
        pairs[3:].to_csv("other_pairs.csv", index=False)
        Path("existing.rec").touch()
        files = {
            "parts.py": PARTS_SOURCE,
            "backbone/small.yaml": "_target_: parts.build_network\npreprocessing: {size: 32}",
            "protocol/spread.yaml": "_target_: parts.Spread",
            "protocol/doubled_spread.yaml": "_target_: parts.DoubledSpread",
        }
        write_files("parts", files)
        torch.save(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8)).state_dict(), "weights.pt")
        synthetic = "dataset=synthetic dataset.root=null dataset.synthetic={people:3,seed:1}"
        run_command("train", f"{synthetic} illumination=tan_triggs output_dir=runs name=trained")
        run_command("retrieve", "-m activation=relu,sigmoid output_dir=runs name=sweep")
        run_command("index", "gallery=gallery.db")
    return root


@pytest.fixture(autouse=True)
def stubbed_environment(workspace, monkeypatch):
    """Replace downloads with an error that names them, and ONNX tracing with a forward pass."""

    def reject_download(download, directory):
        raise UserError(f"Would download {download.filename} to {directory}.")

    def export_outputs(model, descriptor, metadata, path):
        size = model.backbone.meta_backbone.size
        images = torch.arange(size * size * 3).remainder(251).byte().reshape(1, size, size, 3)
        with torch.no_grad():
            (output,) = build_inference_network(model, [descriptor])(images)
        path.write_text(json.dumps([output.tolist(), metadata], default=str))
        return size

    monkeypatch.chdir(workspace)
    monkeypatch.setattr("faceprobe.matching.distances._TENSOR_DEVICE_TYPES", ["cpu"])  # As a GPU.
    monkeypatch.setenv("FACEPROBE_MODELS", "no_models")
    monkeypatch.setenv("FACEPROBE_DATA", "no_data")
    monkeypatch.setattr("faceprobe.storage.downloads.Download.fetch", reject_download)
    monkeypatch.setattr("faceprobe.commands.export.export_onnx", export_outputs)


def build_overrides(command, overrides):
    """Return the baseline of `command` with `overrides`, keeping the last value of each key."""
    default_logger = "logger=null" * (command != "dashboard")
    items = f"{default_logger} {BASELINES[command]} {overrides}".split()
    return list({item.lstrip("~").partition("=")[0]: item for item in items}.values())


def build_invocation(command, overrides):
    schema, arguments = import_command(command).schema, build_overrides(command, overrides)
    return Invocation.from_overrides(command, schema, arguments, open_catalog("parts"))


def run_command(command, overrides):
    """Run one job. Unless it is named, it bypasses the launcher, which takes half of the time."""
    if "name=" in overrides:
        return faceprobe.run(command, build_overrides(command, overrides), config_dir="parts")
    with open_hydra(invocation := build_invocation(command, overrides)) as hydra:
        composed = compose_base_config(invocation, hydra)
    composed.hydra.mode = RunMode.RUN
    return faceprobe.run(composed, config_dir="parts")


def read_content(path):
    """Return what a job computed in the output file `path`, without its recorded settings."""
    if path.name == "results.csv":
        return pd.read_csv(path).filter(["dataset", "metric", "value"]).to_csv()
    if path.suffix == ".csv":
        return pd.read_csv(path).filter(regex="^(?!.*second)").to_csv()
    if path.suffix == ".ckpt":
        state = torch.load(path, weights_only=True)["state_dict"]
        return hashlib.sha256(b"".join(item.numpy().tobytes() for item in state.values())).digest()
    if path.suffix == ".db":
        gallery = faceprobe.Gallery(path, config_dir="parts")
        return repr([gallery.threshold, gallery.search("data/folder/bob/3.png", k=99)])
    return path.read_bytes() if path.suffix in (".onnx", ".png", ".rec") else None


def normalize_names(text):
    return RUN_NAME_PATTERN.sub("RUN", JOB_DIRECTORY_PATTERN.sub("JOB", str(text)))


@cache
def capture_behaviour(command, overrides, spy=""):
    """Run a job, and return its error, its call of `spy`, or else its outputs by path."""
    target, _, keyword = spy.partition(":")

    def stop_at_call(*arguments, **options):
        strides = [item.stride() for item in arguments if isinstance(item, torch.Tensor)]
        texts = [item for item in arguments if isinstance(item, str)]
        raise SpyCalled(options.get(keyword), strides, texts)

    def record_fit(*arguments):  # Error rates on so few images are too coarse to compare.
        network = fit_rbf(*arguments)
        fits.append((float(network.sigma), network.weights.tolist()))
        return network

    fits = []
    shutil.rmtree("outputs", ignore_errors=True)
    for name in ("report_settings.yaml", "display_names.yaml"):  # An earlier case stored them.
        Path("runs/sweep", name).unlink(missing_ok=True)
    try:
        with (
            patch(target, autospec=True, side_effect=stop_at_call) if spy else nullcontext(),
            patch("faceprobe.matching.rbf_classifier.fit_rbf", record_fit),
        ):
            result = run_command(command, overrides)
    except SpyCalled as call:
        return {"call": repr(call)}
    except UserError as error:
        return {"error": str(error)}
    paths = [
        path
        for path in Path("outputs").rglob("*")
        if path.is_file() and IGNORED_NAMES.isdisjoint(path.parts)
    ]
    outputs = {normalize_names(path): read_content(path) for path in paths}
    summary = None if outputs else repr(result.summary)
    return outputs | {"fits": fits, "summary": summary, "directory": normalize_names(result.folder)}


def iter_settings(node, prefix=""):
    for name, value in node.items():
        if value and isinstance(value, dict):
            yield from iter_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def list_settings(command, overrides):
    """Return the resolved value of every setting in the schema of `command`, by dotted key."""
    cfg = resolve_base_config(build_invocation(command, f"logger=wandb {overrides}"))
    return dict(iter_settings(cfg.to_dict()))


def select_case(command, key, value):
    if case := COMMAND_CASES.get((command, key)) or CASES.get(key):
        return case
    if isinstance(value, bool):
        return Case(f"{key}={not value}")
    if isinstance(value, int | float):
        return Case(f"{key}={value + 1 if isinstance(value, int) else value / 2}")
    return None


def find_fault(command, variant, key, case):
    """Return why `case` shows neither an effect of `key` nor a refusal by name, or None."""
    if case is None:
        return "It has no case in setting_cases.py."
    if key in import_command(command).schema.unused_keys:
        case = Case(case.change)  # Its context may not exist for this command.
    context = f"{variant} {case.context}".strip()
    changed = capture_behaviour(command, f"{context} {case.change}", case.spy)
    name = case.change.partition("=")[0].rpartition(".")[2]
    group = key.partition(".")[0]
    names = name, key, f"{group} has no effect", f"takes no {group}"
    if any(re.search(rf"\b{item}\b", changed.get("error", "")) for item in names):
        return None
    baseline = capture_behaviour(command, context, case.spy)
    if "error" in changed and not (case.context or "Would download" in changed["error"]):
        return f"{case.change} fails without naming it: {changed['error']}"
    return f"{case.change} is ignored. {changed.get('error', '')}" if changed == baseline else None


def find_faults(command, variant="", prefixes=""):
    settings = list_settings(command, variant)
    assert "error" not in capture_behaviour(command, variant)
    faults = {
        key: find_fault(command, variant, key, select_case(command, key, value))
        for key, value in settings.items()
        if key.startswith(prefixes)
        and key not in ACCEPTED_UNREAD.get(command, ())
        and not any(fnmatch(key, item) for item in TESTED_ELSEWHERE)
    }
    assert faults
    return {key: fault for key, fault in faults.items() if fault}


@pytest.mark.parametrize("command", list_commands())
def test_every_setting_changes_the_behaviour_or_is_refused(command):
    schema = import_command(command).schema
    if schema.job_command:  # It passes that command's settings on to its jobs.
        job_fields = import_command(schema.job_command).schema.model_fields
        assert schema.model_fields.keys() - job_fields.keys() <= TESTED_ELSEWHERE.keys()
        return
    assert capture_behaviour(command, "") == capture_behaviour.__wrapped__(command, ""), (
        "It is not repeatable."
    )
    faults = find_faults(command)
    assert not faults, json.dumps(faults, indent=1)


@pytest.mark.parametrize(("command", "variant", "prefixes"), VARIANTS)
def test_a_setting_that_another_disables_is_refused(command, variant, prefixes):
    faults = find_faults(command, variant, prefixes)
    assert not faults, json.dumps(faults, indent=1)


def test_a_planted_ignored_setting_is_found_although_it_changes_the_job_hash(monkeypatch):
    monkeypatch.setattr(RetrieveConfig, "iter_unused_settings", lambda cfg: iter(()))
    case = Case("crop.choose=largest", "name=planted")
    assert "is ignored" in find_fault("retrieve", "", "crop.choose", case)
    assert (
        run_command("retrieve", case.context).folder
        != run_command("retrieve", " ".join(case)).folder
    )
