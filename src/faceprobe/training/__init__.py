"""Model training with PyTorch Lightning: the LightningModule, data loading and callbacks."""
