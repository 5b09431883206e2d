"""The `split` settings, and the size of the training set that they give."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Literal

from faceprobe.data.records import Record
from faceprobe.errors import require
from faceprobe.field_traits import Trait


@dataclass(frozen=True)
class SplitConfig:
    """The `split` settings, which divide a data set into training, validation and held-out images.

    Attributes:
        train: The training images of each identity, as a count, a fraction (rounded down), or
            `all`, which leaves none for validation.
        held_out: The fraction of the identities whose images are all withheld from training, to
            evaluate on unseen identities.
        seed: The random seed that selects the held-out identities and the training images.
        folds: For k-fold cross-validation, the number of folds of each identity's images. If None,
            `train` determines the split.
        fold: The zero-based index of the fold that is the validation set. It requires `folds`.
        test: The fraction of each identity's images that is locked as a test set, whatever the
            seed. The other settings divide the rest. None locks nothing.
        validate_on: `test` to score the locked images in place of the validation images.
    """

    train: int | float | Literal["all"] = 0.5
    held_out: float = 0.0
    seed: int = 0
    folds: int | None = None
    fold: int | None = None
    test: Annotated[float | None, Trait.UNHASHED_IF_NULL] = None
    validate_on: Annotated[Literal["test"] | None, Trait.UNHASHED_IF_NULL] = None

    def __post_init__(self) -> None:
        require(
            self.test is None or 0 < self.test < 1,
            f"split.test must be a fraction between 0 and 1, not {self.test}.",
        )
        require(
            self.test or not self.validate_on,
            "split.validate_on=test needs split.test, the fraction of the images to lock.",
        )
        require(self.seed >= 0, f"split.seed must be 0 or more, not {self.seed}.")
        if self.folds is None:
            require(
                self.fold is None,
                f"split.fold={self.fold} needs split.folds, the number of cross-validation folds. "
                "Set split.folds, or remove split.fold.",
            )
        else:
            require(
                2 <= self.folds <= 1000, f"split.folds must be from 2 to 1,000, not {self.folds}."
            )
            require(
                self.train == SplitConfig.train,
                f"Set split.folds={self.folds} or split.train={self.train}, not both: with "
                "cross-validation, the number of folds determines the size of the training set.",
            )
            require(
                self.fold in (None, *range(self.folds)),
                f"split.fold must be from 0 to {self.folds - 1}, not {self.fold}.",
            )
        require(
            self.train == "all"
            or 0 < self.train < 1
            or (isinstance(self.train, int) and self.train >= 1),
            "split.train must be a positive integer or a fraction between 0 and 1, or all, not "
            f"{self.train}. It is the number or fraction of each identity's images to train on.",
        )
        require(
            0 <= self.held_out < 1,
            f"split.held_out must be a fraction, at least 0 and below 1, not {self.held_out}.",
        )

    def compute_train_count(self, image_count: int) -> int:
        """Return how many of one identity's `image_count` images go to the training set.

        Unless `train` is `all`, an identity with two or more images gets at least one training
        image and at least one validation image.
        """
        if self.train == "all":
            return image_count
        train_size = 1 - 1 / self.folds if self.folds else self.train
        requested_count = train_size if train_size >= 1 else train_size * image_count + 1e-9
        return max(1, min(int(requested_count), image_count - 1))


def estimate_training_size(records: list[Record], config: SplitConfig) -> tuple[int, int]:
    """Estimate the training set's (image count, identity count) without decoding any image.

    `records` lists all the images of the data set, and `config` specifies how they are split.
    """
    counts = Counter(record.identity for record in records if record.split in (None, "train"))
    if records[0].split:
        image_count = counts.total()
    else:
        image_count = sum(map(config.compute_train_count, counts.values()))
    trained_fraction = 1 - config.held_out
    return round(trained_fraction * image_count), round(trained_fraction * len(counts))
