"""Runs the commands and code blocks of each page of the manual, at smoke size."""

import io
import pickle
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from benchmarks.packing import write_set
from PIL import Image

from faceprobe.data.sources.synthetic import render_face
from tests.helpers import MOBILEFACENET_RECIPES, REPOSITORY_ROOT, save_synthetic_face
from tests.ijb_files import write_ijb_set

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"```(sh|python|yaml)\n(.*?)```", re.DOTALL)
COMMAND_LINE = re.compile(r"^faceprobe [a-z].*", re.MULTILINE)
NUMERIC_SWEEP = re.compile(r"([\w.]+=[\d.e-]+)(,[\d.e-]+)+")
LONG_SWEEP = re.compile(r"([\w.]+=[^,\[(]+,[^,]+)(,[^,]+)+")
SMOKE_DATASET_OVERRIDES = [
    "dataset=synthetic",
    "dataset.synthetic.people=3",
    "dataset.synthetic.images_per_person=10",
    "crop=none",
]
SMOKE_OVERRIDES_BY_COMMAND = {
    "train": ["trainer.max_epochs=1", "seed=0"],
    "compare": [
        "trainer.max_epochs=1",
        "max_seeds=2",
        "tuning.trial_count=1",
        "tuning.seed_count=1",
        "tuning.max_extensions=0",
        "split.train=2",
    ],
    "retrieve": [],
    "classify": ["repeats=2"],
}
# These replace a value only in a command that sets the key.
SMOKE_VALUES = {"trainer.devices": 1, "hydra.sweeper.n_trials": 2}


def scale_down_argument(argument):
    """Keep one value of a numeric sweep, and two of any other."""
    key = argument.partition("=")[0]
    if key in SMOKE_VALUES:
        return f"{key}={SMOKE_VALUES[key]}"
    match = NUMERIC_SWEEP.fullmatch(argument) or LONG_SWEEP.fullmatch(argument)
    return match[1] if match else argument


def scale_down_command(arguments):
    """Substitute generated faces, a narrow network and the minimum counts. Keep the rest."""
    arguments = list(map(scale_down_argument, arguments))
    command = arguments[0]
    settings = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    if command == "identify" and settings["dataset"] == "lfw":
        return [*arguments, "dataset.root=lfw"]
    if command == "verify" and not settings.keys() & {"pairs", "dataset.root"}:
        return [*arguments, "pairs=pairs.csv"]
    if settings.get("pairs") == "cfp":  # That list needs its data set.
        return [item.replace("pairs=cfp", "pairs=pairs.csv") for item in arguments]
    if "--config-name" in arguments:  # It repeats a small job, which a shell pattern selects.
        return [str(next(Path().glob(item))) if "*" in item else item for item in arguments]
    if command not in SMOKE_OVERRIDES_BY_COMMAND:
        return arguments

    overrides = list(SMOKE_OVERRIDES_BY_COMMAND[command])
    if settings.get("dataset.root") != "photos":  # That command covers the default logger.
        overrides.append("logger=csv")
    is_defined_by_page = Path(f"my_parts/dataset/{settings.get('dataset')}.yaml").exists()
    if "dataset.root" not in settings and not is_defined_by_page:
        overrides += SMOKE_DATASET_OVERRIDES
    experiment = settings.get("experiment")
    has_fixed_backbone = "checkpoint" in settings or experiment in MOBILEFACENET_RECIPES
    if not has_fixed_backbone and "vgg" in settings.get("backbone", "vgg"):
        overrides.append("backbone=vgg_mini")
    if experiment == "insightface":
        overrides += ["~backbone.depth", "~backbone.float32_fc"]
    replaced_keys = {override.partition("=")[0] for override in overrides}
    return [item for item in arguments if item.partition("=")[0] not in replaced_keys] + overrides


def write_photos(shared_directory):
    """Create photos/, query.jpg and pairs.csv from LFW."""
    directories = sorted((shared_directory / "data/lfw_sample/lfw").iterdir())[2:5]
    for identity, directory in zip(("ann", "bob", "cy"), directories, strict=True):
        Path("photos", identity).mkdir(parents=True)
        for index, path in enumerate(sorted(directory.iterdir())[:4]):
            shutil.copyfile(path, f"photos/{identity}/{index}.jpg")
    shutil.copyfile(sorted(directories[0].iterdir())[5], "query.jpg")
    pairs = [
        f"photos/ann/0.jpg,photos/{identity}/{index}.jpg,{identity == 'ann'},female"
        for identity in ("ann", "bob")
        for index in (1, 2)
    ]
    Path("pairs.csv").write_text("\n".join(["path1,path2,same,sex", *pairs]))


def encode_face(identity, index):
    Image.fromarray(render_face(0, identity, index)).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def write_insightface_files(directory):
    """Create a RecordIO set and three `.bin` lists of ten pairs, from generated faces."""
    samples = [(index // 4, encode_face(index // 4, index)) for index in range(12)]
    write_set(directory, samples, len(samples), 3)
    anchor, genuine, impostor = encode_face(3, 0), encode_face(3, 1), encode_face(4, 0)
    content = pickle.dumps(([anchor, genuine, anchor, impostor] * 5, [True, False] * 5))
    for name in ("lfw", "cfp_fp", "agedb_30"):
        (directory / f"{name}.bin").write_bytes(content)


def write_identification_sets(shared_directory):
    """Create small sets in the layouts of LFW, IJB-C and TinyFace."""
    for directory in sorted((shared_directory / "data/lfw_sample/lfw").iterdir())[2:6]:
        Path("lfw", directory.name).mkdir(parents=True)
        for path in sorted(directory.iterdir())[:3]:
            shutil.copyfile(path, Path("lfw", directory.name, path.name))
    write_ijb_set(Path("IJBC"))
    for index, subset in enumerate(("Gallery_Match", "Probe", "Gallery_Distractor")):
        for identity in (1, 2):
            path = Path("tinyface/Testing_Set", subset, f"{identity}_{index}.jpg")
            save_synthetic_face(path, identity, index)


def list_commands(page):
    """Return the command lines of all fenced blocks, including those that are not run."""
    return COMMAND_LINE.findall("".join(page.read_text().split("```")[1::2]))


def has_code(page):
    return bool(CODE_BLOCK.search(page.read_text()) or list_commands(page))


def needs_timm(page):
    all_code = "".join(code for _, code in CODE_BLOCK.findall(page.read_text()))
    return bool(re.search(r"(backbone|checkpoint)=\S*edgeface", all_code))


def make_page_parameter(page):
    """.ci/run selects the tests that need timm by that word in their id."""
    marks = [pytest.mark.slow] * (page.name == "results.md")
    return pytest.param(page, id=page.name + "-timm" * needs_timm(page), marks=marks)


@pytest.mark.parametrize("page", [make_page_parameter(page) for page in PAGES if has_code(page)])
def test_page_runs(page, run_cli, request):
    blocks = CODE_BLOCK.findall(page.read_text())
    all_code = "".join(code for _, code in blocks)
    if needs_timm(page):
        pytest.importorskip("timm", reason="needs timm, the extra of that name")
    if re.search("mobilefacenet|edgeface", all_code):
        request.getfixturevalue("shared_directory")  # It has their weights.
    if re.search("photos|verify", all_code):
        write_photos(request.getfixturevalue("shared_directory"))
    if "identify" in all_code:
        write_identification_sets(request.getfixturevalue("shared_directory"))
    if "ms1m" in all_code:
        write_insightface_files(Path("ms1m"))

    namespace, python_block_count, command_count = {}, 0, 0
    for language, code in blocks:
        if match := re.match(r"# (\S+/\S+)\n", code):  # The first line names a file to create.
            Path(match[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(match[1]).write_text(code)
        elif language == "python":
            exec(code, namespace)
            python_block_count += 1
        for line in COMMAND_LINE.findall(code.replace("\\\n", " ")):
            run_cli(*scale_down_command(shlex.split(line, comments=True)[1:]))
            command_count += 1
    assert python_block_count + command_count > 0, f"{page.name} has code, but none of it ran."
    assert command_count == len(list_commands(page)), "A command is outside an `sh` block."


@pytest.mark.slow
def test_notebook_runs(tmp_path, monkeypatch):
    source = (REPOSITORY_ROOT / "examples/notebook.py").read_text()
    source, match_count = re.subn("(EPOCH_COUNT, SEEDS) = .*", r'\1 = 1, "0"', source)
    assert match_count == 1
    monkeypatch.chdir(tmp_path)
    Path("small.py").write_text(source)
    namespace = runpy.run_path("small.py", run_name="__main__")
    assert namespace["comparisons"].against.tolist() == ["relu"]
    assert namespace["indices"].ravel().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
