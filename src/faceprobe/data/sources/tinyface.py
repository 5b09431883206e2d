"""Lists the probes, gallery images and distractors of TinyFace's test set."""

import re
from pathlib import Path

from faceprobe.data.records import ExcludedImage, Record, make_distractor_identity
from faceprobe.data.sources.layouts import list_images
from faceprobe.errors import UserError, require

_DISTRACTOR_DIRECTORY = "Gallery_Distractor"
_SPLITS_BY_DIRECTORY = {
    "Probe": "probe",
    "Gallery_Match": "gallery",
    _DISTRACTOR_DIRECTORY: "gallery",
}
_TEST_SET_PATHS = ("", "Testing_Set", "tinyface/Testing_Set")


def find_tinyface_records(root: Path) -> tuple[list[Record], list[ExcludedImage]]:
    """Return a `Record` for each image of TinyFace's test set under `root`, and the skipped files.

    The identity of a probe or a gallery match is the integer at the start of its file name.
    """
    root = next((root / path for path in _TEST_SET_PATHS if (root / path / "Probe").is_dir()), root)
    records, excluded = [], []
    for directory, split in _SPLITS_BY_DIRECTORY.items():
        require(
            (root / directory).is_dir(),
            f"{root} has no directory {directory}. Set dataset.root to TinyFace's Testing_Set, "
            f"which contains {', '.join(_SPLITS_BY_DIRECTORY)}.",
        )
        filenames, skipped = list_images(root / directory)
        excluded += [item._replace(path=f"{directory}/{item.path}") for item in skipped]
        for filename in filenames:
            name = f"{directory}/{filename}"
            if directory == _DISTRACTOR_DIRECTORY:
                identity = make_distractor_identity(name)
            elif match := re.match(r"(\d+)_", filename):
                identity = str(int(match[1]))
            else:
                raise UserError(
                    f"{root / name} has no identity: its name must start with an integer and an "
                    "underscore, as in 17_2.jpg."
                )
            records.append(Record(root, name, identity, split))
    return records, excluded
