"""Predicates on a Lightning `Trainer`'s progress, such as whether it is in its last epoch."""

from pytorch_lightning import Trainer


def is_stopping_early(trainer: Trainer, completed_epochs: float) -> bool:
    """Return whether training ends before `max_epochs`, once `completed_epochs` are trained.

    It does at `max_steps`, or if a stop is requested and `min_epochs` and `min_steps` are met.
    """
    step = trainer.global_step
    return step == trainer.max_steps or (
        trainer.should_stop
        and completed_epochs >= (trainer.min_epochs or 0)
        and step >= (trainer.min_steps or 0)
    )


def is_last_epoch(trainer: Trainer) -> bool:
    """Return whether training ends in the current epoch, by `max_epochs` or by an early stop."""
    epoch_count = trainer.current_epoch + 1
    return epoch_count == trainer.max_epochs or is_stopping_early(trainer, epoch_count)


def is_last_batch(trainer: Trainer, batch_index: int) -> bool:
    """Return whether `batch_index` is the epoch's final batch, or training is stopping early."""
    is_epoch_end = batch_index + 1 == trainer.num_training_batches
    return is_epoch_end or is_stopping_early(trainer, trainer.current_epoch)


def is_partial_validation(trainer: Trainer) -> bool:
    """Return whether Lightning is running its pre-training sanity check with a batch limit.

    Scores from such a check may not cover the whole validation set, so they are not recorded.
    """
    return trainer.sanity_checking and trainer.num_sanity_val_steps != float("inf")
