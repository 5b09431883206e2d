"""Renders the results of a face search as image grids and as photos with labeled bounding boxes."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from faceprobe.data.images import UnreadableImageError, as_rgb, read_photo
from faceprobe.data.parallel import map_in_threads
from faceprobe.data.preprocessing.cropping import crop_to_box
from faceprobe.data.records import Box
from faceprobe.gallery.answers import Answer, Match
from faceprobe.reporting.contact_sheets import MARK_STYLES, Tile, save_contact_sheet, select_font
from faceprobe.storage.atomic import write_atomically

_MAX_ANSWER_ROWS, _MATCHES_PER_ROW = 30, 10
# A photo is upscaled until its longer side has this many pixels, so that the labels fit on it.
_MIN_ANNOTATED_IMAGE_SIZE = 1200


def save_search_sheet(path: Path, answers: Sequence[Answer]) -> None:
    """Save a PNG image grid of face search results, with a row for each of the first 30 `answers`.

    A row shows the query face, followed by up to 10 of its nearest faces in the gallery.
    """
    rows = list(map_in_threads(_build_answer_row, answers[:_MAX_ANSWER_ROWS]))
    note = _format_truncation_note(len(rows), len(answers))
    save_contact_sheet(path, f"Each query (left) and its nearest faces{note}", rows)


def save_identity_sheet(path: Path, matches: Sequence[Match]) -> None:
    """Save a PNG image grid of the first 100 `matches`, the gallery faces found for one identity.

    Each face is captioned with its filename and with how its identity was assigned
    (`Match.identity_source`).
    """

    def build_tile(match: Match) -> Tile:
        note = match.identity_source + ("" if match.identity else f", {match.distance:.2f}")
        return Tile(_read_face_crop(match.path, match.box), Path(match.path).name, note=note)

    tiles = list(map_in_threads(build_tile, matches[: _MATCHES_PER_ROW**2]))
    title = f"The faces of {matches[0].identity}{_format_truncation_note(len(tiles), len(matches))}"
    save_contact_sheet(path, title, list(batched(tiles, _MATCHES_PER_ROW, strict=False)))


def save_annotated_photos(directory: Path, answers: Sequence[Answer]) -> list[Path]:
    """Save a JPEG copy of each query photo that has several faces, with each face's search result.

    Args:
        directory: The output directory.
        answers: The search results, one per query face. Each is drawn as a bounding box, labeled
            with the matched identity or with the reason why there is none.

    Returns:
        The paths of the saved files.
    """
    answers_by_query = defaultdict(list)
    for answer in answers:
        answers_by_query[answer.query].append(answer)
    groups = {
        directory / f"{number}-{Path(query).stem[:80]}.jpg": query_answers
        for number, (query, query_answers) in enumerate(answers_by_query.items(), 1)
        if len(query_answers) > 1
    }
    return list(map_in_threads(lambda path: _save_annotated_photo(path, groups[path]), groups))


def format_answer_verdict(answer: Answer) -> str:
    """Return the identity that a search matched to a query face, or the reason why there is none.

    A question mark is appended if the match is uncertain, for example if its distance is close to
    the acceptance threshold.
    """
    return answer.verdict + "?" * answer.is_borderline


def _save_annotated_photo(path: Path, answers: list[Answer]) -> Path:
    photo = read_photo(Path(answers[0].query))
    image = Image.fromarray(as_rgb(photo.pixels))
    scale = max(1.0, _MIN_ANNOTATED_IMAGE_SIZE / max(image.size))
    image = image.resize((round(scale * image.width), round(scale * image.height)))
    canvas = ImageDraw.Draw(image)
    # Identified faces are drawn last, so that no other box covers their labels.
    for answer in sorted(answers, key=lambda answer: answer.identity is not None):
        assert answer.box is not None
        x, y, width, height = answer.box.scale(scale / photo.scale)
        color, _ = MARK_STYLES[None if answer.is_poor else answer.identity is not None]
        font_size = round(max(12, max(image.size) / 250, min(width / 5, max(image.size) / 40)))
        label = _format_answer_label(answer)
        font = select_font(label, font_size)
        canvas.rectangle((x, y, x + width, y + height), outline=color, width=max(2, font_size // 6))
        label_x = max(0, min(x, image.width - font.getlength(label)))
        label_y = min(y + height, image.height - 1.3 * font_size)
        left, _, right, bottom = canvas.textbbox((label_x, label_y), label, font)
        canvas.rectangle((left - 2, label_y, right + 2, bottom + 3), fill=color)
        canvas.text((label_x, label_y), label, "white", font)
    with write_atomically(path, durable=False) as partial_path:
        image.save(partial_path, "JPEG", quality=90)
    return path


def _format_truncation_note(shown_count: int, total_count: int) -> str:
    if shown_count == total_count:
        return ""
    return f": the first {shown_count} of {total_count:,}; the CSV file has all"


def _format_answer_label(answer: Answer) -> str:
    return "too poor" if answer.is_poor else " ".join(format_answer_verdict(answer)[:40].split())


def _build_answer_row(answer: Answer) -> list[Tile]:
    crop = _read_face_crop(answer.query, answer.box)
    query_tile = Tile(crop, _format_answer_label(answer), note=Path(answer.query).name)
    return [query_tile, *map(_build_match_tile, answer.matches[:_MATCHES_PER_ROW])]


def _build_match_tile(match: Match) -> Tile:
    qualifiers = ", too poor" * match.is_poor + ", narrowly" * match.is_borderline
    return Tile(
        _read_face_crop(match.path, match.box),
        caption=match.identity or ("(bystander)" if match.is_bystander else "(no name)"),
        is_match=None if match.is_bystander else match.accepted,
        note=f"{match.distance:.2f}{qualifiers}",
    )


def _read_face_crop(path: str, box: Box | None) -> np.ndarray | None:
    try:
        photo = read_photo(Path(path))
        return crop_to_box(photo.pixels, box.scale(1 / photo.scale)) if box else None
    except UnreadableImageError:  # The photo's drive may be unmounted. The match is still valid.
        return None
