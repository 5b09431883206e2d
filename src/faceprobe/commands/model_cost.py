"""Records the parameters, FLOPs and latency of a scoring job's model, for the main table."""

from collections.abc import Sequence
from dataclasses import asdict

from faceprobe.inference.cost import measure_cost
from faceprobe.inference.descriptors import Descriptor
from faceprobe.models.hardware import choose_device
from faceprobe.models.specs import ModelSpec
from faceprobe.reporting.cost_columns import COST_KEY
from faceprobe.runs.jobs import Job
from faceprobe.storage.cache import Cache


def record_model_cost(
    job: Job, model: ModelSpec, descriptors: Sequence[Descriptor], device: str, cache: Cache
) -> None:
    """Measure the cost of `model`, and add it to the facts that `job` saves when it finishes.

    Args:
        job: An unfinished job.
        model: The job's model.
        descriptors: The job's descriptors. Only those that are the model's unchanged embedding have
            the model's cost.
        device: The `device` setting, which selects the processor to time.
        cache: Stores the counts of parameters and FLOPs.
    """
    if names := [item.name for item in descriptors if not (item.layer or item.activations)]:
        cost = asdict(measure_cost(model, choose_device(device), cache))
        job.record.facts[COST_KEY] = dict.fromkeys(names, cost)
