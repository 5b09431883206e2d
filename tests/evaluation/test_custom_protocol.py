"""An external protocol gets jobs, sweeps, intervals and a report without any further code."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from faceprobe.evaluation.result_specs import TRAINING
from faceprobe.runs.results import read_csv
from tests.helpers import list_job_directories, write_files

# The name `mape` starts with `map`, so a direction inferred from the prefix would be wrong.
PROTOCOL_SOURCE = """
    import numpy as np

    from faceprobe import EvaluationProtocol, MetricSpec, ResultSpec


    class Scatter(EvaluationProtocol):
        result_spec = ResultSpec("Scatter", [MetricSpec("mape", "{direction}", "MAPE", unit=None)])

        def __init__(self, scale):
            self.scale = scale

        def compute_scores(self, inputs, embeddings):
            labels, scores = inputs.faces.labels, {{}}
            for item in embeddings:
                centroids = np.stack([item.vectors[labels == label].mean(0) for label in labels])
                distances = np.linalg.norm(item.vectors - centroids, axis=1)
                scores[item.method] = {{"mape": self.scale * distances}}
            return self.average_image_scores(inputs.faces, scores)
"""
IDENTITY_COUNT = 12
ARGUMENTS = (
    *("evaluate", "--config-dir=parts", "protocol=scatter", "descriptors=[pool5]", "logger=csv"),
    *("dataset=synthetic", f"dataset.synthetic.people={IDENTITY_COUNT}", "backbone=vgg_mini"),
    *("dataset.synthetic.images_per_person=3", "name=a"),
)


def write_protocol(direction):
    yaml = "_target_: scatter_protocol.Scatter\nscale: 100"
    source = PROTOCOL_SOURCE.format(direction=direction)
    write_files("parts", {"scatter_protocol.py": source, "protocol/scatter.yaml": yaml})


@pytest.mark.parametrize(
    ("direction", "verdict_class", "best_row"), [("minimize", "hurts", 0), ("maximize", "helps", 1)]
)
def test_the_report_shows_the_declared_direction_and_an_interval_over_identities(
    run_cli, direction, verdict_class, best_row
):
    write_protocol(direction)
    run_cli(*ARGUMENTS, "-m", "protocol.scale=100,150")
    identity_means = sorted(
        (
            read_csv(job / "outcomes.csv").groupby("identity").mape.mean()
            for job in list_job_directories("a")
        ),
        key=np.mean,
    )
    differences = identity_means[1] - identity_means[0]

    # The report needs only what the jobs stored, so it runs none of the protocol's code.
    shutil.rmtree("parts")
    del sys.modules["scatter_protocol"]
    output = run_cli("report", "runs=outputs/a").out

    assert f"raises MAPE by {differences.mean():.2f} against protocol.scale=100" in output
    assert f'<li class="{verdict_class}">' in Path("outputs/a/report.html").read_text()
    table = Path("outputs/a/tables/evaluate_scatter.md").read_text()
    assert ["**" in row for row in table.splitlines()[2:4]] == [row == best_row for row in (0, 1)]
    assert "percent" not in table
    # For one seed, docs/methods.md gives a t interval over identities, at 1.25 times the variance.
    margin = stats.t.ppf(0.975, IDENTITY_COUNT - 1) * np.sqrt(1.25) * differences.sem()
    (comparison,) = read_csv(Path("outputs/a/tables/comparisons.csv")).to_dict("records")
    assert [comparison["difference low"], comparison["difference high"]] == pytest.approx(
        [differences.mean() - margin, differences.mean() + margin]
    )
    assert comparison["over"] == f"{IDENTITY_COUNT} identities"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["-m", "hydra/sweeper=optuna", "hydra.sweeper.direction=maximize"], "direction=minimize"),
        (["optimized_metric=map"], "Choose from: mape"),
        (["protocol._target_=torch.nn.ReLU"], "subclass of faceprobe.EvaluationProtocol"),
    ],
)
def test_settings_that_contradict_the_declaration_are_rejected(run_cli, overrides, message):
    write_protocol("minimize")
    assert message in run_cli(*ARGUMENTS, *overrides, expect_failure=True).err


@pytest.mark.parametrize("name", ["mape", "mapping_loss", "accuracy_gap", "arp_at_last"])
def test_a_metric_that_is_not_declared_has_no_direction(name):
    assert TRAINING.get_metric(name).spec.direction is None


def test_it_gets_subgroups_and_degradations_without_any_further_code(run_cli):
    write_protocol("minimize")
    run_cli(*ARGUMENTS, "subgroup=identity", "degradations=[occlusion:0.4]")
    (job,) = list_job_directories("a")
    results = read_csv(job / "results.csv").fillna({"subset": ""})
    values = results[results.metric == "mape"].set_index("subset").value
    outcomes = read_csv(job / "outcomes.csv")
    for identity, mean in outcomes.groupby("identity").mape.mean().items():
        assert values[f"identity={identity}"] == pytest.approx(mean)
    assert values[""] == pytest.approx(outcomes.mape.mean())
    assert values["occlusion=0.4"] > values[""]


def test_the_built_in_retrieval_protocol_scores_as_retrieve_does(run_cli):
    yaml = "_target_: faceprobe.evaluation.retrieval.RetrievalProtocol\nks: [1, 2]"
    write_files("parts", {"protocol/scatter.yaml": yaml})
    queries = "dataset.queries_per_person=2"
    output = run_cli(*ARGUMENTS, queries, "-m", "seed=0").out
    assert "mAP" in output
    run_cli("retrieve", *ARGUMENTS[3:-1], queries, "ks=[1,2]", "name=b")
    actual, expected = (read_csv(list_job_directories(name)[0] / "results.csv") for name in "ab")
    assert actual[["metric", "value"]].equals(expected[["metric", "value"]])
    assert "Already finished" in run_cli(*ARGUMENTS, queries).out
