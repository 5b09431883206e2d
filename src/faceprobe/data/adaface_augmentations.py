"""The two augmentations of AdaFace (Kim et al. 2022) that albumentations does not have."""

from math import exp, log, sqrt
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from faceprobe.data.batches import import_albumentations

if TYPE_CHECKING:
    from albumentations import ImageOnlyTransform
else:
    ImageOnlyTransform = import_albumentations().ImageOnlyTransform

_INTERPOLATIONS = (
    *(cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_AREA),
    *(cv2.INTER_CUBIC, cv2.INTER_LANCZOS4),
)


class MaskOutsideCrop(ImageOnlyTransform):
    """An augmentation that sets all pixels outside a random rectangle to black.

    Unlike a random resized crop, it does not move or rescale the aligned face.

    Args:
        min_area: The rectangle's smallest area, as a fraction of the image's.
        max_aspect_ratio: The largest ratio of its longer side to its shorter.
        p: The probability of applying the transform.
    """

    def __init__(
        self, min_area: float = 0.2, max_aspect_ratio: float = 4 / 3, p: float = 0.2
    ) -> None:
        super().__init__(p=p)
        self.min_area, self.max_aspect_ratio = min_area, max_aspect_ratio

    def apply(self, img: np.ndarray, **params: Any) -> np.ndarray:
        generator, (image_height, image_width) = self.random_generator, img.shape[:2]
        for _ in range(10):  # As in torchvision's RandomResizedCrop.
            area = image_height * image_width * generator.uniform(self.min_area, 1)
            ratio = exp(log(self.max_aspect_ratio) * generator.uniform(-1, 1))
            height, width = round(sqrt(area / ratio)), round(sqrt(area * ratio))
            if height <= image_height and width <= image_width:
                top, left = generator.integers([image_height - height + 1, image_width - width + 1])
                result, region = np.zeros_like(img), np.s_[top : top + height, left : left + width]
                result[region] = img[region]
                return result
        return img


class LowResolution(ImageOnlyTransform):
    """An augmentation that downsamples an image by a random factor and restores its size.

    The interpolation method of each of the two steps is chosen at random.

    Args:
        min_scale: The smallest side length after downsampling, as a fraction of the original.
        p: The probability of applying the transform.
    """

    def __init__(self, min_scale: float = 0.2, p: float = 0.2) -> None:
        super().__init__(p=p)
        self.min_scale = min_scale

    def apply(self, img: np.ndarray, **params: Any) -> np.ndarray:
        scale, size = self.random_generator.uniform(self.min_scale, 1), img.shape[1::-1]
        shrinking, enlarging = self.random_generator.choice(_INTERPOLATIONS, 2).tolist()
        small_size = [max(1, int(side * scale)) for side in size]
        small = cv2.resize(img, small_size, interpolation=shrinking)
        return cv2.resize(small, size, interpolation=enlarging)
