"""`faceprobe search`: identifies faces using a gallery, or lists one identity's photos in it."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import pandas as pd

from faceprobe.commands.jobs import JobSpec, open_job, write_excluded_images
from faceprobe.commands.result import Result
from faceprobe.config.base_schema import BaseSchema, InputPath, PositiveInt
from faceprobe.config.run_schema import RunConfig
from faceprobe.config.unused_settings import UnusedSetting
from faceprobe.data.records import NO_FACE_REASON, Box, ExcludedImage
from faceprobe.errors import UserError, require
from faceprobe.field_traits import INPUT_PATH, Trait
from faceprobe.gallery.answers import Answer, Match
from faceprobe.gallery.gallery import Gallery
from faceprobe.gallery.store import require_gallery_file
from faceprobe.inference.embedder import InferenceConfig
from faceprobe.models.hardware import get_gpu_name
from faceprobe.reporting.labels import format_box_position
from faceprobe.reporting.search_sheets import (
    format_answer_verdict,
    save_annotated_photos,
    save_identity_sheet,
    save_search_sheet,
)
from faceprobe.reporting.tables import Table
from faceprobe.runs.results import Row, write_csv
from faceprobe.storage.digests import compute_digest

_MAX_DISPLAYED_VERDICTS = 20
_MAX_SELF_MATCH_DISTANCE = 1e-4  # A nearer match is a copy of the query in the gallery.


class WeightsConfig(BaseSchema):
    """The `backbone` settings of `faceprobe search`.

    `weights` is the new path of the pretrained weights file that the gallery was built with, if
    that file has moved. None uses the default lookup.
    """

    weights: Annotated[str | None, INPUT_PATH]


class SearchConfig(RunConfig):
    """The settings of `faceprobe search`."""

    unused_keys = ("seed", "logger")

    gallery: InputPath
    query: InputPath | None
    person: Annotated[str | None, Trait.TEXT]
    k: PositiveInt
    threshold: float | None
    backbone: WeightsConfig
    device: Annotated[str, Trait.UNHASHED]

    def iter_unused_settings(self) -> Iterator[UnusedSetting]:
        """Yield the inherited unused settings, and `k` in a search by name."""
        yield from super().iter_unused_settings()
        if self.person:
            yield UnusedSetting("k", "person=NAME lists all of that identity's photos")


def search(cfg: SearchConfig) -> Result:
    """Search `cfg.gallery` for the faces in `cfg.query`, or for the photos of `cfg.person`."""
    require(
        (cfg.query is None) != (cfg.person is None),
        "Set exactly one of query=PATH, to identify the faces in a photo or a directory, and "
        "person=NAME, to list the gallery's photos of one identity.",
    )
    require_gallery_file(cfg.gallery)
    gallery = Gallery(
        cfg.gallery,
        weights=cfg.backbone.weights,
        config_dir=cfg.context.catalog,
        model_dir=cfg.model_dir,
        cache=cfg.cache,
        inference=InferenceConfig(device=cfg.device),
    )
    if cfg.query:
        return _search_by_query(cfg, gallery, cfg.query)
    return _search_by_identity(cfg, gallery, str(cfg.person))


def _search_by_identity(cfg: SearchConfig, gallery: Gallery, identity: str) -> Result:
    matches = gallery.photos_of(identity, cfg.threshold)
    rows = [
        {
            "path": match.path,
            "how": match.identity_source,
            "distance": None if match.identity else match.distance,
            "poor": match.is_poor,
        }
        | _build_box_columns("", match.box)
        for match in matches
    ]
    table = pd.DataFrame(rows)
    with open_job(cfg, JobSpec(inputs={"photos": compute_digest(rows)})) as job:
        write_csv(job.directory / "photos.csv", table)
        save_identity_sheet(job.directory / "photos.png", matches)
        job.finish()
    displayed = [{key: row[key] for key in ("path", "how", "distance")} for row in rows]
    return Result(job.directory, table, [Table("", "", displayed), f"Files: {job.directory}"])


def _search_by_query(cfg: SearchConfig, gallery: Gallery, query: Path) -> Result:
    all_answers = gallery.search(query, cfg.k, cfg.threshold)
    answers = [answer for answer in all_answers if not answer.problem]
    excluded = [ExcludedImage(item.query, item.problem) for item in all_answers if item.problem]
    if not answers:
        path, reason = excluded[0].path, excluded[0].reason
        hint = (
            " If the face is small, rebuild the gallery with `faceprobe index` and a larger "
            "crop.detection_size."
        )
        raise UserError(
            f"The query has no usable face: {path}: {reason}.{hint * (reason == NO_FACE_REASON)}"
        )

    rows = [row for answer in answers for row in _iter_match_rows(answer)]
    matches = pd.DataFrame(rows)
    spec = JobSpec(inputs={"matches": compute_digest(rows)})
    with open_job(cfg, spec, gpu_name=get_gpu_name(cfg.device)) as job:
        write_csv(job.directory / "matches.csv", matches)
        by_quality = sorted(answers, key=lambda answer: answer.is_poor)
        save_search_sheet(job.directory / "matches.png", by_quality)
        annotated = save_annotated_photos(job.directory / "drawn", answers)
        write_excluded_images(job, excluded)
        job.finish()
    threshold = gallery.resolve_threshold(cfg.threshold)
    summary: list[Table | str] = [_build_match_table(answers, threshold.value or 0)]
    summary += [*_summarize_verdicts(answers), str(threshold)]
    if annotated:
        summary.append(f"Group photos annotated with the answers: {job.directory / 'drawn'}")
    return Result(job.directory, matches, [*summary, f"Files: {job.directory}"])


def _build_box_columns(prefix: str, box: Box | None) -> Row:
    return {prefix + name: round(value) for name, value in box._asdict().items()} if box else {}


def _iter_match_rows(answer: Answer) -> Iterator[Row]:
    for rank, match in enumerate(answer.matches, 1):
        yield {
            "query": answer.query,
            "rank": rank,
            "path": match.path,
            "identity": match.identity,
            "distance": match.distance,
            "accepted": match.accepted,
            **_build_box_columns("query_", answer.box),
            **_build_box_columns("match_", match.box),
            "answer": answer.verdict,
            "answer_path": answer.evidence and answer.evidence.path,
            "query_poor": answer.is_poor,
            "match_poor": match.is_poor,
            "answer_borderline": answer.is_borderline,
        }


def _build_match_table(answers: list[Answer], threshold: float) -> Table:
    """Return the printed table of the gallery matches for each query face in `answers`.

    With one query photo, all matches are listed. With several, each face gets one row: the match
    that determined its identity, or else the nearest one that is not a copy of the query.
    """
    is_overview = len({answer.query for answer in answers}) > 1
    all_matches = [
        match for answer in answers for match in _select_displayed_matches(answer, False)
    ]
    query_directory = _find_common_directory([answer.query for answer in answers])
    match_directory = _find_common_directory([match.path for match in all_matches])
    rows = []
    for answer in sorted(answers, key=lambda answer: (answer.is_poor, answer.query, answer.box)):
        query_cells = {
            "query": str(Path(answer.query).relative_to(query_directory)),
            "face at": format_box_position(answer.box) if answer.box else "",
            "answer": format_answer_verdict(answer),
        }
        for match in _select_displayed_matches(answer, is_overview):
            placeholder = "(a bystander)" if match.is_bystander else "(a face with no name)"
            match_cells = {
                "near face": match.identity or placeholder,
                "distance": match.distance,
                "accepted": _format_acceptance(match, threshold),
                "photo": str(Path(match.path).relative_to(match_directory.parent)),
            }
            rows.append(query_cells | match_cells)
            query_cells = dict.fromkeys(query_cells, "")
    return Table("", "", rows)


def _format_acceptance(match: Match, threshold: float) -> str:
    """Return the text of the `accepted` column for `match`: `yes`, `with doubt` or `no`.

    A reason follows `no` if the match was rejected although its distance is below `threshold`.
    """
    if match.accepted:
        return "with doubt" if match.is_borderline else "yes"
    if match.distance >= threshold:
        return "no"
    if match.is_bystander:
        return "no: a bystander"
    return "no: the near face is too poor" if match.is_poor else "no"


def _summarize_verdicts(answers: list[Answer]) -> Iterator[str]:
    if len(answers) > 1:
        counts = Counter(map(format_answer_verdict, answers))
        top_counts = counts.most_common(_MAX_DISPLAYED_VERDICTS)
        displayed = ", ".join(f"{verdict} ({count:,})" for verdict, count in top_counts)
        ellipsis = ", ..." * (len(counts) > _MAX_DISPLAYED_VERDICTS)
        yield f"The {len(answers):,} faces: {displayed}{ellipsis}"
    if any(answer.is_borderline for answer in answers):
        yield (
            "A ? marks a match that is close to the threshold, or whose label was guessed in a "
            "group photo. Check it: it may be another identity."
        )


def _select_displayed_matches(answer: Answer, is_overview: bool) -> list[Match]:
    non_copies = (match for match in answer.matches if match.distance > _MAX_SELF_MATCH_DISTANCE)
    evidence = answer.evidence or next(non_copies, answer.matches[0])
    return [evidence] if is_overview else list(dict.fromkeys([*answer.matches, evidence]))


def _find_common_directory(paths: list[str]) -> Path:
    return Path(os.path.commonpath([Path(path).parent for path in paths]))
