"""Saves PNG image grids (contact sheets) of face crops, with captions and colored borders."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont, ImageOps

from faceprobe.data.faces import FaceDataset
from faceprobe.data.image_dataset import ImageDataset
from faceprobe.data.images import UnreadableImageError
from faceprobe.storage.atomic import write_atomically

if TYPE_CHECKING:  # That module imports torch, which `faceprobe inspect` does not need.
    from faceprobe.matching.metrics import RetrievalScores

# The color and the caption prefix for each value of `Tile.is_match`.
MARK_STYLES = {
    True: ("#0072B2", "\N{CHECK MARK} "),
    False: ("#D55E00", "\N{BALLOT X} "),
    None: ("#222222", ""),
}
_TILE_SIZE, _TILE_GAP, _CAPTION_HEIGHT = 112, 8, 18
_MAX_QUERY_ROWS, _MAX_CROP_ROWS, _CROPS_PER_ROW = 8, 12, 10
_EXAMPLES_PER_IDENTITY = 3
# The system fonts of Linux, macOS and Windows.
_CJK_FONT_FILENAMES = ("NotoSansCJK-Regular.ttc", "Hiragino Sans GB.ttc", "msyh.ttc")


@dataclass(frozen=True)
class Tile:
    """One cell of an image grid: a face crop with up to two lines of text below it.

    Attributes:
        pixels: A (H, W) or (H, W, 3) uint8 image, or None to leave the image area blank.
        caption: The first line of text.
        is_match: True draws a blue border and a check mark, for a correct or accepted match. False
            draws an orange border and a cross, for a wrong or rejected match. None draws neither.
        note: The second line of text.
    """

    pixels: np.ndarray | None
    caption: str
    is_match: bool | None = None
    note: str = ""


def save_contact_sheet(path: Path, title: str, rows: Sequence[Sequence[Tile]]) -> None:
    """Save a grid of captioned face crops as a PNG image.

    Args:
        path: The PNG file to write.
        title: The text above the grid.
        rows: The grid cells, row by row. Rows may differ in length.
    """
    font, column_width = _load_default_font(), _TILE_SIZE + _TILE_GAP
    has_notes = any(tile.note for row in rows for tile in row)
    row_height = column_width + _CAPTION_HEIGHT * (2 if has_notes else 1)
    header_height = 2 * _TILE_GAP + _CAPTION_HEIGHT
    title_width = int(font.getlength(title)) + 2 * _TILE_GAP
    width = max(_TILE_GAP + column_width * max(map(len, rows)), title_width)
    sheet = Image.new("RGB", (width, header_height + len(rows) * row_height + _TILE_GAP), "white")
    canvas = ImageDraw.Draw(sheet)
    canvas.text((_TILE_GAP, _TILE_GAP), title, "#222222", font)
    for row_index, row in enumerate(rows):
        for column_index, tile in enumerate(row):
            x, y = _TILE_GAP + column_index * column_width, header_height + row_index * row_height
            if tile.pixels is not None:
                face = Image.fromarray(tile.pixels).convert("RGB")
                sheet.paste(ImageOps.pad(face, (_TILE_SIZE, _TILE_SIZE), color="#eeeeee"), (x, y))
            color, prefix = MARK_STYLES[tile.is_match]
            if tile.is_match is not None:
                border = x, y, x + _TILE_SIZE - 1, y + _TILE_SIZE - 1
                canvas.rectangle(border, outline=color, width=3)
            _draw_caption_line(canvas, (x, y + _TILE_SIZE + 2), prefix + tile.caption, color)
            _draw_caption_line(canvas, (x, y + _TILE_SIZE + _CAPTION_HEIGHT), tile.note, "#555555")
    with write_atomically(path, durable=False) as partial_path:
        sheet.save(partial_path, "PNG", compress_level=3)


def save_sample_crops(path: Path, dataset_name: str, faces: ImageDataset) -> None:
    """Save an image grid that previews a data set, with a row of face crops per sampled identity.

    Args:
        path: The PNG file to write.
        dataset_name: The name shown in the title of the grid.
        faces: The data set to sample at even intervals.
    """
    index_rows = faces.select_preview_indices(_MAX_CROP_ROWS, _CROPS_PER_ROW)
    rows = [[_build_tile(faces, index) for index in indices] for indices in index_rows]
    save_contact_sheet(path, f"{dataset_name}: a sample of the crops", rows)


def save_labeled_crops(path: Path, title: str, faces: FaceDataset, indices: Sequence[int]) -> None:
    """Save an image grid of selected face crops, each captioned with its identity and filename.

    Args:
        path: The PNG file to write.
        title: The text above the grid.
        faces: The data set that contains the crops.
        indices: The indices in `faces` of the crops to show. Only the first 120 are shown.
    """
    tiles = [
        replace(_build_tile(faces, index), note=Path(faces.get_name_and_identity(index)[0]).name)
        for index in indices[: _MAX_CROP_ROWS * _CROPS_PER_ROW]
    ]
    save_contact_sheet(path, title, list(batched(tiles, _CROPS_PER_ROW, strict=False)))


def build_worst_query_rows(faces: FaceDataset, scores: RetrievalScores) -> list[list[Tile]]:
    """Return image grid rows for the 8 retrieval queries with the lowest average precision.

    Each row has the query image, followed by its top-ranked matches. A match is marked as correct
    if it has the same identity as the query.
    """
    rows = []
    for position in np.argsort(scores.per_query["map"], kind="stable")[:_MAX_QUERY_ROWS]:
        query_index = scores.query_indices[position]
        matches = [
            _build_tile(faces, index, bool(faces.labels[index] == faces.labels[query_index]))
            for index in scores.match_indices[position]
        ]
        rows.append([_build_tile(faces, query_index), *matches])
    return rows


def save_worst_errors(path: Path, faces: ImageDataset, outcomes: pd.DataFrame) -> None:
    """Save an image grid of the misclassified validation images that have the highest loss.

    Each row has one such image, then examples of its true identity and of its predicted identity.

    Args:
        path: The PNG file to write.
        faces: The data set that contains the validation images.
        outcomes: The per-image validation results, with the columns `row` (the image's index in
            `faces`), `path`, `identity`, `predicted`, `val_error` and `val_loss`.
    """

    def build_examples(identity: str, error_index: int, is_match: bool) -> list[Tile]:
        indices = outcomes.row[(outcomes.identity == identity) & (outcomes.row != error_index)]
        tiles = [_build_tile(faces, index, is_match) for index in indices[:_EXAMPLES_PER_IDENTITY]]
        tiles = tiles or [Tile(None, identity, is_match)]
        return tiles + [Tile(None, "")] * (_EXAMPLES_PER_IDENTITY - len(tiles))

    errors = outcomes[outcomes.val_error > 0].nlargest(_MAX_QUERY_ROWS, "val_loss")
    rows = [
        [
            Tile(faces.load_crop(error.row), Path(error.path).name),
            *build_examples(error.identity, error.row, is_match=True),
            *build_examples(error.predicted, error.row, is_match=False),
        ]
        for error in errors.itertuples()
    ]
    title = "The worst errors (left), their true identity, and the predicted identity"
    save_contact_sheet(path, title, rows)


def select_font(text: str, size: int = 12) -> ImageFont.FreeTypeFont:
    """Return a font of `size` pixels for drawing `text`.

    Text with Chinese, Japanese or Korean characters gets a system CJK font, if one is installed.
    All other text gets DejaVu Sans.
    """
    font = _load_cjk_font() if max(text, default=" ") >= "\u2e80" else _load_default_font()
    return font if size == font.size else font.font_variant(size=size)


def _build_tile(faces: ImageDataset, index: int, is_match: bool | None = None) -> Tile:
    try:
        return Tile(faces.load_crop(index), faces.get_name_and_identity(index)[1], is_match)
    except UnreadableImageError:  # The images of a packed data set are not validated in advance.
        return Tile(None, "unreadable")


def _draw_caption_line(
    canvas: ImageDraw.ImageDraw, position: tuple[int, int], text: str, color: str
) -> None:
    """Draw `text` on one line at `position`, truncated to the width of one cell of the grid."""
    text = " ".join(text[:40].split())
    font = select_font(text)
    while font.getlength(text) > _TILE_SIZE:
        text = text[:-2] + "\N{HORIZONTAL ELLIPSIS}"
    canvas.text(position, text, color, font)


@cache
def _load_cjk_font() -> ImageFont.FreeTypeFont:
    for filename in _CJK_FONT_FILENAMES:
        with suppress(OSError):
            return ImageFont.truetype(filename, 12)
    return _load_default_font()


@cache
def _load_default_font() -> ImageFont.FreeTypeFont:
    """Load the DejaVu Sans font that is bundled with matplotlib, without importing matplotlib."""
    spec = find_spec("matplotlib")
    assert spec is not None
    assert spec.origin is not None
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", 12)
