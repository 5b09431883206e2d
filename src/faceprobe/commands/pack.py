"""`faceprobe pack`: writes a data set as a RecordIO file, or a pair list as a `.bin` file."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

import pandas as pd

from faceprobe.commands.faces import build_data_source, open_packed_reader
from faceprobe.commands.jobs import JobSpec, open_job, write_counts, write_excluded_images
from faceprobe.commands.pair_lists import load_dataset_config, locate_pair_list
from faceprobe.commands.result import Result
from faceprobe.config.packing_schema import PackConfig
from faceprobe.data.faces import FaceDataset, check_excluded_images, prepare_face_dataset
from faceprobe.data.packing.bin_writer import (
    assign_consecutive_folds,
    order_pairs,
    write_verification_bin,
)
from faceprobe.data.packing.chunks import Chunk, ChunkBuilder
from faceprobe.data.packing.recordio_writer import check_outputs_absent, open_recordio_writer
from faceprobe.data.pair_dataset import list_identity_keys
from faceprobe.data.records import ExcludedImage, Record
from faceprobe.data.sources.datasets import filter_by_min_images, find_records
from faceprobe.data.sources.pair_formats import locate_default_pairs, read_pair_list
from faceprobe.data.sources.pairs import get_pair_list_name, is_bin_format
from faceprobe.data.sources.recordio import RecordIOReader
from faceprobe.errors import require
from faceprobe.formatting import format_count
from faceprobe.inference.group_photos import assign_group_photo_labels, log_unverified_labels
from faceprobe.progress import track_progress
from faceprobe.reporting.tables import Table
from faceprobe.runs.results import Row, write_csv
from faceprobe.storage.digests import compute_digest


def pack(cfg: PackConfig) -> Result:
    """Write `cfg.file`: a data set if it ends in `.rec`, or a pair list if it ends in `.bin`."""
    require(
        "file" in cfg.context.swept_keys or cfg.context.job_count == 1,
        f"The jobs of this sweep would all write {cfg.file}. Run one command for each file.",
    )
    require(not cfg.file.is_dir(), f"file={cfg.file} is a directory.")
    return _pack_pairs(cfg) if cfg.writes_pairs else _pack_dataset(cfg)


def _pack_dataset(cfg: PackConfig) -> Result:
    with open_recordio_writer(cfg.file, overwrite=cfg.overwrite) as writer:
        excluded_keys = _read_excluded_keys(cfg)
        chunks, excluded = _build_chunks(cfg, excluded_keys)
        settings = cfg.select_hashed_settings(cfg.to_dict())
        inputs = compute_digest(settings, sorted(excluded_keys), cfg.dataset.paper_counts)
        # The key has the cache's generation, which changes whenever a release alters the crops.
        writer.write_chunks(chunks, cfg.cache.make_key(inputs))
        excluded += writer.excluded
        counts = {"images": writer.image_count, "identities": len(writer.identities)}
        versions = compute_digest(inputs, [chunk.version for chunk in chunks])
        spec = JobSpec(
            {"dataset": cfg.dataset.name}, inputs={"file": str(cfg.file), "parts": versions}
        )
        with open_job(cfg, spec) as job:
            write_excluded_images(job, excluded)
            require(
                writer.image_count or any(item.is_data_loss for item in excluded),
                f"No image of dataset={cfg.dataset.name} remains to pack.",
            )
            check_excluded_images(excluded, writer.image_count, cfg.dataset)
            writer.commit(cfg.image_size)
            counts["left_out"] = len(excluded)
            results = write_counts(cfg, job, spec, counts)
            job.finish()
    return Result(job.directory, results, _build_summary(cfg, counts, [], job.directory))


def _read_excluded_keys(cfg: PackConfig) -> frozenset[str]:
    """Return the keys of the names that the identities in `cfg.disjoint_from` may have."""
    default_dataset = cfg.dataset if cfg.reads_image_files else load_dataset_config(cfg, "lfw")
    keys: set[str] = set()
    for item in cfg.disjoint_from:
        require(
            not is_bin_format(item),
            f"disjoint_from matches identities by name, but {item} has no names. Give the pair "
            "list that it was made from.",
        )
        path, dataset = locate_pair_list(cfg, item, default_dataset)
        path = path or locate_default_pairs(dataset, cfg.data_dir)
        records = set(chain.from_iterable(read_pair_list(path, dataset, cfg.data_dir)[1]))
        keys.update(*map(list_identity_keys, records))
    return frozenset(keys - {""})


def _build_chunks(
    cfg: PackConfig, excluded_keys: frozenset[str]
) -> tuple[list[Chunk], list[ExcludedImage]]:
    """Return the chunks of `cfg.dataset`, and the files that are in none of them."""
    dataset, crop_cache = cfg.dataset, build_data_source(cfg).crop_cache
    builder = ChunkBuilder(cfg.encoder, crop_cache.cropper, excluded_keys)
    if dataset.is_sharded:
        return builder.split_shards(dataset.resolve_root(cfg.data_dir)), []
    if dataset.is_packed:
        reader = open_packed_reader(cfg, dataset)
        require(
            not (
                isinstance(reader, RecordIOReader) and reader.path.resolve() == cfg.file.resolve()
            ),
            f"file={cfg.file} is the data set that is being read. Choose another path.",
        )
        return builder.split_reader(reader), []

    def load_faces(records: list[Record]) -> FaceDataset:
        faces = prepare_face_dataset(records, dataset, crop_cache, cfg.illumination)
        faces = assign_group_photo_labels(faces, dataset, cfg.model_dir)
        log_unverified_labels(faces, dataset)
        return faces

    records, excluded = _select_records(cfg)
    return builder.split_records(records, load_faces), excluded


def _select_records(cfg: PackConfig) -> tuple[list[Record], list[ExcludedImage]]:
    """Return the image files that `dataset.min_images` and `splits` select, and the others."""
    records, excluded = find_records(cfg.dataset, cfg.data_dir)
    require(
        cfg.splits == ["train"] or any(record.split for record in records),
        f"splits has no effect, because dataset={cfg.dataset.name} has no predefined splits.",
    )
    identities = {record.identity for record in filter_by_min_images(records, cfg.dataset)}
    selected = []
    for record in records:
        if record.identity not in identities:
            reason = f"its identity has fewer than dataset.min_images={cfg.dataset.min_images}"
        elif record.split not in (None, *cfg.splits):
            reason = f"in the {record.split} split, which the setting splits omits"
        else:
            selected.append(record)
            continue
        excluded.append(ExcludedImage(record.name, reason, is_data_loss=False))
    return selected, excluded


def _pack_pairs(cfg: PackConfig) -> Result:
    outputs = [] if cfg.overwrite else [cfg.file]
    check_outputs_absent(outputs)
    path, dataset = (
        locate_pair_list(cfg, cfg.pairs, cfg.dataset) if cfg.pairs else (None, cfg.dataset)
    )
    loaded = replace(build_data_source(cfg), dataset=dataset).load_pairs(path)
    faces, pairs = loaded.faces, loaded.pairs
    contents = list(track_progress(cfg.encoder.encode_faces(faces), "Packing", len(faces)))
    order, has_same_folds = order_pairs(pairs)
    name = get_pair_list_name(cfg.pairs) if cfg.pairs else dataset.name
    inputs = {"file": str(cfg.file), "pairs": loaded.compute_fingerprint()}
    spec = JobSpec({"dataset": name}, inputs=inputs)
    counts = {"pairs": len(order), "genuine_pairs": int(pairs.is_genuine.sum())}
    counts |= {"images": len(faces), "left_out_pairs": loaded.excluded_pair_count}
    with open_job(cfg, spec) as job:
        write_excluded_images(job, faces.excluded)
        check_outputs_absent(outputs)
        images = [contents[index] for index in loaded.pair_indices[order].flat]
        write_verification_bin(cfg.file, images, pairs.is_genuine[order])
        table = pd.DataFrame([pairs.names[index] for index in order], columns=["path1", "path2"])
        table = table.assign(
            same=pairs.is_genuine[order], fold=assign_consecutive_folds(len(order))
        )
        write_csv(job.directory / "pairs.csv", table)
        results = write_counts(cfg, job, spec, counts)
        job.finish()
    notes = []
    if not has_same_folds:
        notes.append(
            "A .bin file has ten folds of equal size, which this list lacks, so its pairs were "
            "divided anew. Its accuracy may differ slightly from the list's."
        )
    if count := sum(not sample.is_detected for sample in faces.samples):
        notes.append(f"No face was found in {format_count(count, 'image')}, packed uncropped.")
    return Result(
        job.directory, results, _build_summary(cfg, counts, notes, job.directory), notes=notes
    )


def _build_summary(
    cfg: PackConfig, counts: dict[str, int], notes: list[str], directory: Path
) -> list[Table | str]:
    row: Row = {name.replace("_", " "): count for name, count in counts.items()}
    row |= {"crop": cfg.crop.method, "MB": f"{cfg.file.stat().st_size / 1e6:,.1f}"}
    return [Table("", "", [row]), *notes, f"File: {cfg.file}", f"Job: {directory}"]
