# %% [markdown]
# # faceprobe from Python
#
# Run this file as a script, or cell by cell in VS Code or Jupyter (with Jupytext). It uses
# generated faces and a small untrained network, so it downloads nothing and takes about a minute.

# %%
import numpy as np
import pandas as pd
import torch

import faceprobe

EPOCH_COUNT, SEEDS = 6, "0,1,2"

# %% [markdown]
# ## Train one model
#
# `run` takes the command line's settings. `results` has one row per metric and epoch.

# %%
settings = {"experiment": "smoke", "trainer.max_epochs": EPOCH_COUNT, "logger": "csv"}
training_result = faceprobe.run("train", settings | {"name": "notebook_model"})
epoch_metrics = training_result.results.pivot_table("value", "epoch", "metric")
print(epoch_metrics[["val_error", "map"]])

# %% [markdown]
# ## Train with a custom activation
#
# A class defined in a cell works as a `_target_`. Jobs with the same `name` write to one run
# directory. With `multirun=True`, comma-separated values define a sweep.


# %%
class ShiftedReLU(torch.nn.Module):
    """A ReLU whose input is shifted by 0.1."""

    def forward(self, x):
        return torch.relu(x + 0.1)


sweep_settings = settings | {"seed": SEEDS, "name": "notebook_study"}
faceprobe.run("train", sweep_settings | {"activation": "relu"}, multirun=True)
faceprobe.run("train", sweep_settings | {"activation._target_": ShiftedReLU}, multirun=True)

# %% [markdown]
# ## Compare the activations
#
# Printing a result shows the command line's output. The tables are also saved in `tables/`.

# %%
report = faceprobe.run("report", {"runs": "outputs/notebook_study", "baseline": "relu"})
print(report)
comparisons = pd.read_csv(report.folder / "tables" / "comparisons.csv")
print(comparisons[["method", "against", "difference"]])

# %% [markdown]
# ## Compute embeddings and find nearest neighbors
#
# `embed` takes paths, PIL images or arrays. Here each query is a darker copy of a gallery image.

# %%
model = faceprobe.load(training_result.folder)
images = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype=np.uint8)
gallery, queries = model.embed(images), model.embed((0.9 * images).astype(np.uint8))
distances, indices = faceprobe.nearest(queries, gallery, k=1)
print(indices.ravel(), distances.ravel().round(4))
