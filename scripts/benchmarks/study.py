"""Times `retrieve` with all thirteen VGG descriptors on LFW's 62 largest identities."""

import tempfile

from benchmarks.extraction import measure_onnx_runtime_throughput
from benchmarks.harness import find_dataset_directory, print_result, run_isolated, time_command
from benchmarks.search import measure_scikit_learn_throughput

BACKBONE = "vgg16_imagenet"
IMAGE_COUNT = 3005  # the images, of 3,023, in which a face is detected
DESCRIPTOR_SIZES = [4096] * 11 + [100_352] * 2


def main() -> None:
    """Print the command's time, and a baseline time that is extrapolated from throughputs."""
    if not find_dataset_directory("lfw"):
        return
    with tempfile.TemporaryDirectory() as cache_directory:
        overrides = "dataset=lfw", f"cache_dir={cache_directory}"
        # This caches the crops, because the baseline does not include face detection either.
        time_command("inspect", *overrides)
        seconds = time_command("retrieve", *overrides, f"backbone={BACKBONE}", "device=cpu")
    images_per_second = run_isolated(measure_onnx_runtime_throughput, BACKBONE, tuned=True)
    terms_per_second = run_isolated(measure_scikit_learn_throughput)
    extraction_seconds = len(DESCRIPTOR_SIZES) * IMAGE_COUNT / images_per_second
    search_seconds = IMAGE_COUNT**2 * sum(DESCRIPTOR_SIZES) / terms_per_second
    baseline_seconds = extraction_seconds + search_seconds
    print_result(
        "`retrieve`: 13 descriptors on LFW, no features cached",
        f"{seconds:.0f} s",
        f"an ONNX Runtime pass each and scikit-learn, extrapolated: {baseline_seconds:,.0f} s",
        baseline_seconds / seconds,
    )
