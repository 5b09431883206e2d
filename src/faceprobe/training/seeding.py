"""Seeds the global random number generators for training.

Training reseeds them at fixed batch indices, so a run resumes exactly although checkpoints do not
store generator states.
"""

import random
from collections.abc import Sequence

import numpy as np
import torch

RESEED_INTERVAL = 50  # In batches. Mid-epoch checkpoints are saved only at multiples of it.


def seed_generators(entropy: Sequence[int], device: torch.device) -> None:
    """Seed the global random number generators of Python, NumPy and PyTorch.

    The seed is derived from the integers in `entropy`, such as the run's seed and the epoch. The
    current GPU's generator is seeded only if `device` is a CUDA device.
    """
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - a user's loss may draw from the global generator
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
