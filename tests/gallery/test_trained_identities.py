"""A gallery's threshold is never fitted on identities that its model was trained on."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from faceprobe import Gallery
from faceprobe.gallery.calibration import fit_threshold
from tests.helpers import make_image_directory, save_synthetic_face

DIRECTORY_OVERRIDES = "dataset=folder", "dataset.root=photos", "crop=none"


def test_impostors_are_accepted_at_the_target_rate_beside_trained_identities():
    """As after fine-tuning, trained identities are far apart and other faces fall near them."""
    rng, centers = np.random.default_rng(0), np.eye(64, dtype=np.float32)[:30]

    def draw_untrained(count):
        return centers[rng.integers(30, size=count)] + rng.normal(0, 0.05, (count, 64))

    trained = centers.repeat(20, 0) + rng.normal(0, 0.01, (600, 64))
    vectors = np.concatenate([trained, draw_untrained(1000)]).astype(np.float32)
    trained_names = [f"trained {index // 20}" for index in range(600)]
    names = trained_names + [f"other {index}" for index in range(1000)]
    distances = np.array(
        [np.linalg.norm(vectors - row, axis=1).min() for row in draw_untrained(2000)]
    )

    threshold = fit_threshold(vectors, names, "euclidean", 0.01, None, True, set(trained_names))
    assert "1,000 faces of 1,000 identities" in threshold.source
    assert 0.002 < (distances < threshold.value).mean() < 0.025
    alone = fit_threshold(
        vectors[:600], trained_names, "euclidean", 0.01, None, True, trained_names
    )
    assert alone.value is None


@pytest.mark.slow
def test_a_gallery_of_only_trained_identities_names_no_impostor(run_cli):
    make_image_directory(Path("photos"))
    training = "backbone=vgg_mini", "trainer.max_epochs=1", "logger=null", "name=model"
    run_cli("train", *DIRECTORY_OVERRIDES, *training)
    Path("photos/ann").rename("photos/renamed")  # It is known by its photos, and bob by his name.
    for index in range(4):
        save_synthetic_face(Path(f"photos/bob/{index}.png"), 1, index + 10)
    arguments = "index", "gallery=g.db", *DIRECTORY_OVERRIDES
    assert "trained on every indexed" in run_cli(*arguments, "checkpoint=outputs/model").out
    impostor = save_synthetic_face(Path("impostor.png"), 20, 0)
    assert [answer.identity for answer in Gallery("g.db").search(impostor)] == [None]

    save_synthetic_face(Path("photos/dee/0.png"), 9, 0)
    assert "1 labeled faces of 1 identities that the model was not" in run_cli(*arguments).out

    with closing(sqlite3.connect("g.db")) as connection, connection:  # As 0.2.0 wrote it.
        connection.execute("DELETE FROM settings WHERE name = 'trained_names'")
    assert Gallery("g.db").threshold.value is None
    run_cli(*arguments, "checkpoint=outputs/model")
    assert Gallery("g.db").threshold.value > 0
