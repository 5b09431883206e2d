"""Plots how AB-ReLU (average-biased ReLU) transforms its input, as in figures 1-3 of its paper."""

import numpy as np
import torch

from faceprobe.models.activations import ABReLU
from faceprobe.reporting.charts import Line, LineChart, Panel


def build_activation_chart() -> LineChart:
    """Plot the transfer function of ReLU, and of AB-ReLU for mean inputs of -1 and +1."""

    def build_panel(title: str, mean: float, alpha: float) -> Panel:
        inputs = torch.linspace(-4, 4, 161)[None] + mean
        line = Line("", inputs[0].numpy(), ABReLU(alpha)(inputs)[0].numpy())
        return Panel(title, "input", "output", [line], {"xlim": (-3, 3), "ylim": (-0.2, 4)})

    panels = [
        build_panel("ReLU", mean=0, alpha=0),
        build_panel("AB-ReLU, mean input -1", mean=-1, alpha=1),
        build_panel("AB-ReLU, mean input +1", mean=1, alpha=1),
    ]
    return LineChart("activations", "", panels)


def build_layer_signal_chart(inputs: np.ndarray) -> LineChart:
    """Plot one layer's values for one face image, before and after ReLU and AB-ReLU.

    Args:
        inputs: The (D,) float32 output of the fully connected layer `fc7`, before its activation.
            AB-ReLU is applied to it with alpha 1, 2 and 5.
    """
    signals = {f"Input (mean {inputs.mean():.2f})": inputs}
    for alpha in (0, 1, 2, 5):
        outputs = ABReLU(alpha)(torch.tensor(inputs)[None])[0].numpy()
        name = f"AB-ReLU, alpha {alpha}" if alpha else "ReLU"
        signals[f"{name}: {np.mean(outputs > 0):.0%} pass"] = outputs
    unit_indices = np.arange(len(inputs))
    panels = [
        Panel(title, "unit", "value", [Line("", unit_indices, signal)])
        for title, signal in signals.items()
    ]
    return LineChart("signals", "", panels)
