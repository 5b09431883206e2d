"""Converts the internal names of metrics, methods and data sets to the names that reports show."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from faceprobe.data.records import Box
from faceprobe.runs.metric_specs import Metric, match_metric_name

_DEFAULT_DISPLAY_NAMES = {
    **{"ab_relu": "AB-ReLU", "relu": "ReLU", "leaky_relu": "leaky ReLU", "frelu": "FReLU"},
    **{"rbf": "RBF head", "arcface": "ArcFace", "variance": "variance spread"},
    **{"vggface": "VGGFace", "vgg16_imagenet": "VGG-16 (ImageNet)"},
    **{"mobilefacenet": "MobileFaceNet", "sgdm": "SGDM", "adamw": "AdamW"},
    **{"att": "AT&T", "yale": "Yale", "exyaleb": "ExYaleB", "lfw": "LFW", "pubfig": "PubFig"},
    **{"feret": "FERET", "ar": "AR", "pasc": "PaSC", "polyunir": "PolyU-NIR"},
    **{"cfp": "CFP", "cfp_fp": "CFP-FP", "cfp_ff": "CFP-FF", "agedb_30": "AgeDB-30"},
    **{"cplfw": "CPLFW", "calfw": "CALFW", "sllfw": "SLLFW", "xqlfw": "XQLFW", "rfw": "RFW"},
    **{"bfw": "BFW", "ijbb": "IJB-B", "ijbc": "IJB-C", "tinyface": "TinyFace"},
    **{"low_resolution": "low resolution", "jpeg": "JPEG", "edgeface": "EdgeFace"},
    **{"cosface": "CosFace", "adaface": "AdaFace", "iresnet": "IResNet"},
    **{"synthetic": "generated faces", "checkpoint=none": "no checkpoint"},
    **{"checkpoint=last": "last checkpoint", "checkpoint=best": "best checkpoint"},
}


class NameCell(NamedTuple):
    """A table cell with two forms of a name, such as `ab_relu` and `AB-ReLU`.

    CSV output uses `raw_name`. All other output formats use `display_name`.
    """

    raw_name: str
    display_name: str


@dataclass(frozen=True)
class DisplayNames:
    """A callable that converts a label such as `ab_relu, rbf` to `AB-ReLU, RBF head` for display.

    Attributes:
        overrides: The user's `display_names` setting, which maps internal names to display names.
            It takes precedence over the built-in display names.
        method_names: The names of whole methods, by label. They never apply to a term of a label.
    """

    overrides: Mapping[str, str] = field(default_factory=dict)
    method_names: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, label: str) -> str:
        if label in self.method_names:
            return self.method_names[label]
        names = {**_DEFAULT_DISPLAY_NAMES, **self.overrides}
        # A bracketed suffix, as in `att [0.1.0]`, is kept unchanged.
        text, bracket, suffix = label.partition(" [")
        name = names.get(text) or ", ".join(names.get(term, term) for term in text.split(", "))
        return name + bracket + suffix

    def make_cell(self, label: str) -> NameCell | None:
        """Return a table cell with `label` and its display name, or None if `label` is empty."""
        return NameCell(label, self(label)) if label else None


def format_metric_name(metric: Metric) -> str:
    """Return the name of `metric` as shown in tables and charts, such as `held-out mAP`.

    A parameter in the metric's key, such as the 10 in `arp_at_10`, is included in the name.
    """
    spec = metric.spec
    parameter = match_metric_name(spec.name, metric.name) or ""
    name = spec.display_name or spec.name.replace("_", " ")
    # Rates are written as papers write them: 1e-4 for 0.0001, and 1e-6 for 1e-06.
    number = re.sub(r"^0\.(0+)1$", lambda match: f"1e-{len(match[1]) + 1}", parameter)
    name = name.replace("{number}", number.replace("e-0", "e-"))
    name = name.replace("{name}", DisplayNames()(parameter))
    return f"held-out {name}" if metric.subset == "held_out" else name


def format_box_position(box: Box) -> str:
    """Return the top left corner of the bounding `box` as the text `x, y`, rounded to integers."""
    return f"{round(box.x)}, {round(box.y)}"
