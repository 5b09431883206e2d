"""Configures process-wide state: glibc's memory allocator, environment variables and warnings.

Only the `faceprobe` command line applies this configuration. Importing faceprobe as a library
leaves the process unchanged.
"""

import atexit
import os
import platform
import sys
import warnings

_DEFAULT_ENVIRONMENT = {
    "NO_ALBUMENTATIONS_UPDATE": "1",  # Otherwise importing it contacts pypi.org.
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "POSSIBLE_USER_WARNINGS": "off",  # Lightning warns about deliberate choices.
    # torch warns about this call of Lightning's in each DDP process.
    "PYTHONWARNINGS": "ignore:`isinstance(treespec",
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENCV_LOG_LEVEL": "ERROR",
    "OPENCV_FOR_THREADS_NUM": "1",  # Images are already processed in parallel threads.
}
# By default glibc returns large blocks to the kernel, and faulting them in again halves training
# speed. These tunables keep them on the heap, in huge pages, and disable the small-block caches,
# which would fragment it.
_ALLOCATOR_TUNABLES = ":".join(
    f"glibc.malloc.{setting}"
    for setting in (
        "mmap_max=0",
        f"trim_threshold={2**40}",
        "hugetlb=1",
        "tcache_count=0",
        "mxfast=0",
    )
)


def get_allocator_environment() -> dict[str, str]:
    """Return the GLIBC_TUNABLES environment variable that tunes glibc's malloc for faster training.

    The returned dict is empty if the C library is not glibc or if the variable is already set.
    """
    is_tunable = platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ
    return {"GLIBC_TUNABLES": _ALLOCATOR_TUNABLES} if is_tunable else {}


def restart_with_tuned_allocator() -> None:
    """Re-execute this process with GLIBC_TUNABLES set, to tune glibc's malloc for faster training.

    The restart is necessary because glibc reads that environment variable only at startup. Nothing
    happens if the variable is already set or the C library is not glibc.
    """
    if environment := get_allocator_environment():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | environment)


def _suppress_stderr_at_exit() -> None:
    """Redirect standard error to the null device, to hide false leak warnings at interpreter exit.

    `run_command` calls `gc.freeze()` after its imports, which makes exiting two seconds faster but
    causes Triton, a dependency of PyTorch, to report the frozen objects as leaks. This function is
    an `atexit` handler, so handlers that are registered later run before it and can still print.
    """
    if sys.__stderr__:
        sys.__stderr__.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def prepare_process() -> None:
    """Set environment variables that turn off telemetry and noisy logs in third-party libraries.

    Call it before importing Lightning, albumentations, OpenCV or wandb. Variables that are already
    set keep their values. It also limits OpenCV to one thread, disables Pillow's image size limit
    and warnings, and registers a handler that silences standard error at interpreter exit.
    """
    atexit.register(_suppress_stderr_at_exit)
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from PIL import Image

    # Pillow's limit is below the size of a phone photo. `data.images.MAX_PIXELS` applies instead.
    Image.MAX_IMAGE_PIXELS = None
    warnings.filterwarnings("ignore", module="PIL")
