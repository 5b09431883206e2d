import tracemalloc
from itertools import count, islice

import pytest

from faceprobe import UserError
from faceprobe.data.sources import tables
from faceprobe.data.sources.manifest import read_manifest
from faceprobe.data.sources.synthetic import render_face
from faceprobe.data.split_config import SplitConfig
from faceprobe.data.splits import split_faces
from tests.helpers import load_test_dataset, make_image_directory

BASE_CSV = "path,identity,x,y,width,height\na/é.png,007,1,2,30,40\nb/2.png,NA,,,,\n"
CSV_VARIANTS = {
    "excel": "\ufeff" + BASE_CSV.replace("\n", "\r\n"),
    "old mac": BASE_CSV.replace("\n", "\r"),
    "semicolons": "sep=;\n" + BASE_CSV.replace(",", ";").replace("30", "30,0"),
    "tabs": BASE_CSV.replace(",", "\t"),
    "title": "Our faces, 2024\n\n" + BASE_CSV,
    "empty rows": BASE_CSV.replace("\n", "\n,,,,,\n\n"),
    "case and spaces": BASE_CSV.replace("path,identity", " Path , IDENTITY").replace(
        ",007", ", 007 "
    ),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in BASE_CSV.split()),
    "backslashes": BASE_CSV.replace("/", "\\"),
    "other order": "note,identity,path,x0,y0,x1,y1,\n,NA,b/2.png\nhi,007,a/é.png,1,2,31,42,\n",
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_spreadsheet_variants_give_equal_records(variant, tmp_path):
    (tmp_path / "faces.CSV").write_bytes(CSV_VARIANTS[variant].encode())
    records, excluded = read_manifest(tmp_path)
    assert [(record.name, record.identity, record.box) for record in records] == [
        ("a/é.png", "007", (1, 2, 30, 40)),
        ("b/2.png", "NA", None),
    ]
    assert not excluded


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BASE_CSV.encode("utf-16"), "CSV UTF-8"),
        (BASE_CSV.encode("cp1252"), "CSV UTF-8"),
        (b"file,name\na,b", "columns path and identity"),
        (b"path,identity\na,Lee, Ann", "line 2: more cells"),
        (b'path,identity\na,"Lee\nb,Ann\n', "line 3.*quote"),
        (b"path,identity\na,Ann\nb,ann", "line 3.*letter case"),
        (b"path,identity,split\na,A,holdout", "line 2: the split 'holdout'"),
        (b"path,identity,split\na,A,train\nb,A,", "no split for b"),
        (b"path,identity,x,y,w,h\na,A,1,2,,4", "not four numbers"),
        (b"path,identity,x,y,w,h\na,A,0.1,0.2,0.5,0.5", "in pixels"),
        (b'path,identity,x,y,w,h\na,A,"1,200",9,90,90', "thousands or decimals"),
        (b"path,identity,path\na,A,b", "two columns named path"),
    ],
)
def test_invalid_manifest_error_names_the_cause(content, message, tmp_path):
    (tmp_path / "m.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_manifest(tmp_path / "m.csv")


def load_manifest_dataset(root, header, rows):
    make_image_directory(root, images_per_identity=6)
    (root / "m.csv").write_text("\n".join([header, *rows]))
    return load_test_dataset(root / "m.csv", layout="manifest")


def test_boxes_are_cropped_and_unusable_rows_are_excluded(tmp_path):
    rows = [
        "ann/0.png,a,10,20,30,40",
        "ann/0.png,a,11,20,30,40",
        "ann/0.png,b,50,20,30,40",
        "ann/1.png,a,500,0,9,9",
        "gone.png,a",
    ]
    faces = load_manifest_dataset(tmp_path, "path,identity,x,y,width,height", rows)
    assert (faces.load_crop(0) == render_face(0, 0, 0)[20:60, 10:40]).all()
    assert faces.identities == ["a", "b"]
    assert [item.reason for item in faces.excluded] == [
        "its face box lies outside the image",
        "cannot be read: No such file or directory",
        "duplicate of ann/0.png",
    ]


def test_group_is_never_in_both_train_and_val(tmp_path):
    rows = [
        f"{identity}/{index}.png,{identity},{'party' if index < 2 else identity + str(index // 2)}"
        for identity in ("ann", "bob")
        for index in range(6)
    ]
    faces = load_manifest_dataset(tmp_path, "path,identity,group", rows)
    for seed in range(8):
        split = split_faces(faces, SplitConfig(), seed)
        train_groups = {faces.samples[index].record.group for index in split.train}
        val_groups = {faces.samples[index].record.group for index in split.val}
        assert val_groups, seed
        assert not train_groups & val_groups, seed


def test_explicit_split_is_retained_and_validated(tmp_path):
    rows = [
        f"{identity}/{index}.png,{identity},{subset},"
        for identity in ("ann", "bob")
        for index, subset in enumerate(["TRAIN", "Valid", "test"])
    ]
    header = "path,identity,split,group"
    faces = load_manifest_dataset(tmp_path, header, [*rows, "ann/0.png,ann,val,"])
    split = split_faces(faces, SplitConfig(), 0)
    assert (split.train.tolist(), split.val.tolist()) == ([0, 3], [1, 4])
    faces = load_manifest_dataset(tmp_path, header, [row + "burst" for row in rows])
    with pytest.raises(UserError, match="'burst' is both inside and outside"):
        split_faces(faces, SplitConfig(), 0)


def test_gallery_row_without_identity_is_a_distractor_and_other_columns_are_kept(tmp_path):
    rows = "a,Ann,Gallery,F", "b,,gallery,", "c,,gallery,", "d,Ann,query,F", "e,,probe,M"
    (tmp_path / "m.csv").write_text("\n".join(["path,identity,split,Sex", *rows]))
    records, excluded = read_manifest(tmp_path / "m.csv")
    assert [record.split for record in records] == ["gallery"] * 3 + ["probe"]
    assert len({record.identity for record in records}) == 3
    assert records[0].attributes == {"identity": "Ann", "split": "Gallery", "sex": "F"}
    assert [item.path for item in excluded] == ["e"]


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("extra_columns", "extra_cells"),
    [("", ""), (",x,y,w,h", ",1,2,30,40"), ("".join(f",c{n}" for n in range(28)), ",{}" * 28)],
    ids=["shortest rows", "boxes", "distinct cells"],
)
def test_memory_extrapolated_to_the_limits_is_under_4_gb(extra_columns, extra_cells, tmp_path):
    row_count, numbers = 4000, count(10**7)
    rows = (
        f"{index // 20}/{index}.jpg,{index // 20}" + extra_cells.format(*islice(numbers, 28))
        for index in range(row_count)
    )
    path = tmp_path / "m.csv"
    path.write_text("\n".join([f"path,identity{extra_columns}", *rows]))
    column_count = 2 + extra_columns.count(",")
    max_row_count = min(tables.MAX_LINE_COUNT, tables.MAX_CELL_COUNT // column_count)
    assert measure_peak_bytes(lambda: read_manifest(path)) / row_count * max_row_count < 4e9


@pytest.mark.parametrize(
    ("header", "row", "row_count", "message"),
    [
        ("path,identity\n", "a,b\n", 5_000_001, "5,000,000 lines"),
        ("path,identity" + "," * 998 + "\n", "a,b\n", 30_001, "30,000,000 cells"),
        ("path,identity\n", "," * 1000, 30_001, "30,000,000 cells"),
    ],
    ids=["many rows", "wide header", "one long row"],
)
def test_manifest_past_a_limit_is_refused_before_parsing(header, row, row_count, message, tmp_path):
    (tmp_path / "m.csv").write_text(header + row * row_count)

    def read():
        with pytest.raises(UserError, match=message):
            read_manifest(tmp_path / "m.csv")

    assert measure_peak_bytes(read) < 30e6
