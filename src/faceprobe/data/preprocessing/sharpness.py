"""Detection of defocus and motion blur from a crop's power spectrum, independently of any model."""

import numpy as np

from faceprobe.data.images import as_grayscale, resize

# In a 112 x 112 aligned crop, this region has the eyes, nose and mouth, and no background.
_INNER_FACE_REGION = np.s_[30:102, 20:92]
_REGION_SIZE = 72
_HANN_WINDOW = np.outer(np.hanning(_REGION_SIZE), np.hanning(_REGION_SIZE))
_FREQUENCY_Y, _FREQUENCY_X = np.meshgrid(*[np.fft.fftfreq(_REGION_SIZE)] * 2, indexing="ij")
_RADIAL_FREQUENCY = np.hypot(_FREQUENCY_Y, _FREQUENCY_X)  # In cycles per pixel.
_ANGLE_DEGREES = np.degrees(np.arctan2(_FREQUENCY_Y, _FREQUENCY_X))
_LOW_FREQUENCY_MASK = (_RADIAL_FREQUENCY > 0.02) & (_RADIAL_FREQUENCY < 0.06)
_HIGH_FREQUENCY_MASKS = [
    (_RADIAL_FREQUENCY > 0.07)
    & (_RADIAL_FREQUENCY < 0.14)
    & (np.abs((_ANGLE_DEGREES - angle + 90) % 180 - 90) < 15)
    for angle in range(0, 180, 15)
]
_MIN_POWER_RATIO = 0.004  # A typical LFW face has six times this ratio.


def is_blurred(crop: np.ndarray) -> bool:
    """Return whether `crop`, an aligned uint8 face image, has defocus or motion blur.

    A face counts as blurred if, along any direction of its power spectrum, the ratio of
    high-frequency to low-frequency power is at most `_MIN_POWER_RATIO`.
    """
    face = as_grayscale(resize(crop, 112, 112))[_INNER_FACE_REGION].astype(np.float32)
    power = np.abs(np.fft.fft2((face - face.mean()) * _HANN_WINDOW)) ** 2
    min_high_frequency_power = min(power[mask].mean() for mask in _HIGH_FREQUENCY_MASKS)
    return bool(min_high_frequency_power <= _MIN_POWER_RATIO * power[_LOW_FREQUENCY_MASK].mean())
