"""The Viola-Jones and YuNet face detectors, each run once on an image at one input size."""

import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from faceprobe.data.images import as_grayscale, as_rgb, resize_to_max_side, resize_to_max_side_fast
from faceprobe.data.onnx_sessions import open_session
from faceprobe.data.records import Box
from faceprobe.errors import require
from faceprobe.storage.digests import compute_file_sha256
from faceprobe.storage.downloads import Download

YUNET_DOWNLOAD = Download(
    "https://github.com/opencv/opencv_zoo/raw/main/models/face_detection_yunet/"
    "face_detection_yunet_2023mar.onnx",
    "sha256:8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
    "face_detection_yunet_2023mar.onnx",
)
YUNET_SCORE_THRESHOLD = 0.6

_session_lock = threading.Lock()
_thread_local = threading.local()  # OpenCV's cascade classifier is not thread-safe.


@dataclass(frozen=True, eq=False)
class Detection:
    """A detected face, in the coordinates of the image that was searched.

    Attributes:
        box: Its bounding box.
        landmarks: (5, 2) the x and y of the eyes, nose and mouth corners, or None if the detector
            provides no landmarks.
        score: The detector's confidence, from 0 to 1.
    """

    box: Box
    landmarks: np.ndarray | None = None
    score: float = 1.0


def detect_viola_jones(pixels: np.ndarray, max_side: int) -> list[Detection]:
    """Detect faces in the uint8 `pixels`, downscaled so that neither side exceeds `max_side`."""
    if not hasattr(_thread_local, "cascade"):
        path = Path(cv2.__file__).parent / "data" / "haarcascade_frontalface_default.xml"
        require(
            path.is_file(),
            f"OpenCV {cv2.__version__} has no Viola-Jones cascade file at {path}, which "
            "crop=viola_jones needs. Install opencv-python-headless<5.",
        )
        _thread_local.cascade = cv2.CascadeClassifier(str(path))
    resized = as_grayscale(resize_to_max_side(pixels, max_side))
    min_size = max(24, min(resized.shape) // 8)
    boxes = _thread_local.cascade.detectMultiScale(resized, 1.1, 5, minSize=(min_size, min_size))
    scale = max(pixels.shape[:2]) / max(resized.shape)
    return [Detection(Box(*box).scale(scale)) for box in sorted(np.asarray(boxes).tolist())]


def fetch_yunet_model(model_dir: Path) -> Path:
    """Return the path of the YuNet face detector's ONNX file, after verifying its checksum.

    The file is downloaded into `model_dir` if it is missing.
    """
    path = YUNET_DOWNLOAD.fetch(model_dir)
    require(
        YUNET_DOWNLOAD.checksum.endswith(compute_file_sha256(path)),
        f"{path} is not the YuNet model: its SHA-256 checksum differs from that of the published "
        "face detector. Delete the file so that it is downloaded again, or replace it with "
        f"{YUNET_DOWNLOAD.url}",
    )
    return path


def detect_yunet(
    pixels: np.ndarray, max_side: int, model_path: Path, min_score: float = YUNET_SCORE_THRESHOLD
) -> list[Detection]:
    """Detect faces with YuNet, and return them in descending order of score.

    The results equal those of OpenCV's `FaceDetectorYN`, in half the time.

    Args:
        pixels: (H, W) or (H, W, 3) uint8.
        max_side: The image is downscaled so that neither side exceeds this.
        model_path: The path of the YuNet face detector's ONNX file.
        min_score: The lowest score of a detection to return.
    """
    resized = resize_to_max_side_fast(pixels, max_side)
    height, width = resized.shape[:2]
    if min(height, width) <= 32:  # The image is too small to contain a face.
        return []
    # The network takes BGR, padded to a multiple of 32.
    padded_height, padded_width = height + -height % 32, width + -width % 32
    batch = np.zeros((1, 3, padded_height, padded_width), np.float32)
    batch[0, :, :height, :width] = as_rgb(resized).transpose(2, 0, 1)[::-1]
    with _session_lock:
        session = _get_yunet_session(model_path)
    outputs = [output[0] for output in session.run(None, {"input": batch})]
    levels = [
        _decode_yunet_level(outputs[level::3], stride, padded_width, min_score)
        for level, stride in enumerate((8, 16, 32))
    ]
    boxes, landmarks, scores = map(np.concatenate, zip(*levels, strict=True))
    scale = max(pixels.shape[:2]) / max(height, width)
    return [
        Detection(Box(*(scale * boxes[i]).tolist()), scale * landmarks[i], float(scores[i]))
        for i in cv2.dnn.NMSBoxes(boxes.astype(int).tolist(), scores.tolist(), 0, 0.3)
    ]


def _decode_yunet_level(
    outputs: list[np.ndarray], stride: int, input_width: int, min_score: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Decode the YuNet outputs of one feature map, whose cells are `stride` pixels apart.

    Returns the (K, 4) boxes as (x, y, width, height), the (K, 5, 2) landmarks and the (K,) scores
    of the K cells that score at least `min_score`, in pixels of the network's input.
    """
    class_scores, objectness, box_offsets, landmark_offsets = outputs
    scores = np.sqrt(class_scores[:, 0] * objectness[:, 0])
    indices = np.flatnonzero(scores >= min_score)
    cells = np.column_stack(np.divmod(indices, input_width // stride)[::-1])
    centers, sizes = cells + box_offsets[indices, :2], np.exp(box_offsets[indices, 2:])
    landmarks = cells[:, None] + landmark_offsets[indices].reshape(-1, 5, 2)
    return stride * np.hstack([centers - sizes / 2, sizes]), stride * landmarks, scores[indices]


@cache
def _get_yunet_session(model_path: Path) -> Any:
    import onnx  # It is imported here so that only commands that run YuNet load it.

    model = onnx.load_model_from_string(model_path.read_bytes())
    # The file fixes the input at 640 x 640, although the layers accept any multiple of 32.
    height, width = model.graph.input[0].type.tensor_type.shape.dim[2:]
    height.dim_param, width.dim_param = "height", "width"
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[1].dim_param = f"cells_of_{output.name}"
    return open_session(model.SerializeToString(), thread_count=1)
