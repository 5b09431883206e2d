"""Computes a training batch's loss and statistics, either eagerly or with `torch.compile`."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from faceprobe.errors import format_single_line
from faceprobe.torch_internals import raise_recompile_limit

type Inputs = Tensor | list[Tensor]  # uint8 images, or the cached outputs of the frozen layers.
type StepOutput = tuple[Tensor, Tensor]

log = logging.getLogger(__name__)


def compute_step(module: Any, inputs: Inputs, labels: Tensor) -> StepOutput:
    """Compute the training loss of one batch, and the statistics to log for it.

    Args:
        module: The `FaceModule` whose `compute_loss` is called.
        inputs: B uint8 images, or the precomputed outputs of the backbone's frozen layers for them.
        labels: (B,) class indices.

    Returns:
        The scalar loss, and a detached 1-D float32 tensor of statistics. Its first element is the
        loss. If `compute_loss` called the head to get (B, classes) logits, a second element is the
        number of misclassified images.
    """
    recorded = module.head.recorded_logits = []
    loss = module.compute_loss(inputs, labels)
    module.head.recorded_logits = None
    statistics = [loss.detach().float().reshape(())]
    for output in recorded:
        if isinstance(output, Tensor) and output.shape == (len(labels), len(module.identities)):
            output = output.detach().argmax(1) != labels
        if isinstance(output, Tensor) and output.dtype == torch.bool:
            statistics.append(output.sum(dtype=torch.float32))
            break
    return loss, torch.stack(statistics)


@cache
def _get_compiled_step(uses_cuda_graphs: bool) -> Callable[..., StepOutput]:
    # The module is an argument, so the jobs of a sweep share the graph if their shapes agree.
    # `fallback_random` makes dropout draw the numbers that it draws eagerly.
    options: dict[str, Any] = {"triton.cudagraphs": uses_cuda_graphs, "fallback_random": True}
    return torch.compile(compute_step, fullgraph=True, dynamic=False, options=options)


class StepRunner:
    """Computes each training batch's loss with `compute_step`, optionally under `torch.compile`.

    If compilation fails, or a later step would need to recompile, it logs a warning and uses eager
    mode from then on. A batch whose size differs from `batch_size`, such as an epoch's last, always
    runs eagerly.

    Args:
        should_compile: Whether to use `torch.compile`.
        batch_size: The number of images that this process receives in a full batch.
    """

    def __init__(self, should_compile: bool = False, batch_size: int = 0) -> None:
        self.should_compile, self.batch_size = should_compile, batch_size
        self.has_compiled = False

    def __call__(
        self, module: Any, inputs: Inputs, labels: Tensor, accumulates_gradients: bool
    ) -> StepOutput:
        """Return the batch's (loss, statistics) tensors. The next call may overwrite the loss.

        If `accumulates_gradients` is true, CUDA graphs are disabled, because replaying a graph
        would overwrite the accumulated gradients.
        """
        if not self.should_compile or len(labels) != self.batch_size:
            return compute_step(module, inputs, labels)
        step = _get_compiled_step(labels.is_cuda and not accumulates_gradients)
        torch.compiler.cudagraph_mark_step_begin()
        try:
            # Code that would recompile for each epoch or step is faster in eager mode.
            stance = "fail_on_recompile" if self.has_compiled else "default"
            with torch.compiler.set_stance(stance), raise_recompile_limit():
                loss, statistics = step(module, inputs, labels)
            output = loss, statistics.clone()  # The graph's next replay overwrites its outputs.
            self.has_compiled = True
        except Exception as error:  # If the code itself is at fault, running it raises again.
            self.should_compile = False
            output = compute_step(module, inputs, labels)
            cause = format_single_line(error).partition(" Explanation:")[0][:160]
            cause = "it reads a Python value that changes." if self.has_compiled else cause
            log.warning("The training step does not compile, so it runs eagerly: %s", cause)
        return output
