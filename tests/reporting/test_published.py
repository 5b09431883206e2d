"""Published scores are marked as comparable only under the paper's protocol."""

from itertools import product

from tests.helpers import save_synthetic_face
from tests.reporting.helpers import read_report_table


def test_classification_is_comparable_only_without_illumination_normalization(
    run_cli, shared_directory
):
    overrides = "pipelines=pca_rbf", "repeats=2", "logger=csv", "name=a"
    run_cli("classify", "-m", "dataset=att", "illumination=none,tan_triggs", *overrides)
    table = read_report_table("a", "published")
    assert table.published.tolist() == [4.675] * 2
    assert table.status.tolist() == ["comparable", "not comparable: normalised light"]


def test_retrieval_lists_every_difference_from_the_paper(run_cli, tmp_path):
    for identity, index in product(range(3), range(4)):
        path = tmp_path / f"faces/p{identity}/p{identity}_{index:04}.png"
        save_synthetic_face(path, identity, index)
    dataset = "dataset=lfw", "dataset.root=faces", "dataset.min_images=1", "crop=none"
    overrides = "backbone=vgg_mini", "descriptors=35AR", "ks=10", "logger=csv", "name=a"
    run_cli("retrieve", "-m", *dataset, *overrides)
    row = read_report_table("a", "published").iloc[0]
    assert row.published == 97.69
    assert row.status == "not comparable: other images, another crop, other weights"
