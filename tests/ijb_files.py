"""Writes a small set in InsightFace's IJB packaging, and pools its templates with plain loops."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from PIL import Image

from faceprobe.data.preprocessing.alignment import ARCFACE_TEMPLATE
from faceprobe.data.sources.synthetic import render_face

SUBJECT_COUNT = 6
CSV_HEADER = "TEMPLATE_ID,SUBJECT_ID,FILENAME,SIGHTING_ID,FACE_X,FACE_Y,FACE_WIDTH,FACE_HEIGHT"


class ListedImage(NamedTuple):
    name: str
    subject: int
    template: int
    medium: int
    score: float


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))


def write_ijb_set(root, prefix="ijbc"):
    """Give each subject s the gallery template s + 1, and probe templates s + 100 and s + 200."""
    rng, images = np.random.default_rng(0), []
    for subject in range(SUBJECT_COUNT):
        for offset, media in ((1, [0, 1]), (100, [2, 2, 2, 3]), (200, [2])):
            for medium in media:
                score = round(rng.uniform(0.1, 1), 3)
                name = f"{len(images) + 1}.png"
                images.append(ListedImage(name, subject, subject + offset, medium, score))
    images = [images[index] for index in rng.permutation(len(images))]
    (root / "loose_crop").mkdir(parents=True)
    landmark_lines = []
    for index, image in enumerate(images):
        pixels = render_face(0, image.subject, index)
        Image.fromarray(pixels).save(root / "loose_crop" / image.name)
        points = ARCFACE_TEMPLATE * len(pixels) / 112 + rng.normal(0, 2, (5, 2))
        landmark_lines.append([image.name, *points.round(3).ravel(), image.score])
    meta = root / "meta"
    write_lines(meta / f"{prefix}_name_5pts_score.txt", landmark_lines)
    write_lines(meta / f"{prefix}_face_tid_mid.txt", [(i.name, *i[2:4]) for i in images])
    write_lines(meta / f"{prefix}_template_pair_label.txt", list_template_pairs())
    for suffix, templates in (
        ("probe_mixed", range(100, 300)),
        ("gallery_G1", range(1, 3)),
        ("gallery_G2", range(3, 100)),
    ):
        rows = [f"{i.template},{i.subject},img/{i.name},1,,,," for i in images if i[2] in templates]
        (meta / f"{prefix}_1N_{suffix}.csv").write_text("\n".join([CSV_HEADER, *rows]))
    return images


def list_template_pairs():
    return [
        (first + 1, second + offset, int(first == second))
        for first in range(SUBJECT_COUNT)
        for second in range(SUBJECT_COUNT)
        for offset in (100, 200)
    ]


def pool_with_loops(images, vectors, uses_scores=True):
    """Return each template's unit vector by ID."""
    media = defaultdict(lambda: defaultdict(list))
    for image, vector in zip(images, vectors.astype(float), strict=True):
        media[image.template][image.medium].append(vector * (image.score if uses_scores else 1))
    sums = {key: sum(np.mean(frames, 0) for frames in media[key].values()) for key in media}
    return {key: vector / np.linalg.norm(vector) for key, vector in sums.items()}
