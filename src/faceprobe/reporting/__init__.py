"""Builds statistics, tables, figures, an HTML report and a wandb dashboard from finished jobs."""
