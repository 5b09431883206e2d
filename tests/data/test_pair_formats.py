"""Each pair list is generated as its benchmark publishes it, and must parse to the same pairs."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from faceprobe import UserError
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.data.sources.packed_pairs import read_verification_bin
from faceprobe.data.sources.pair_formats import locate_default_pairs, read_pair_list
from faceprobe.data.sources.pairs import get_pair_list_name
from tests.helpers import write_files

LFW = DatasetConfig("lfw", pattern=r"(?P<identity>[^/]+)_(?P<photo>\d{4})\.{image}")
# Ten folds, each of two genuine and then two impostor pairs: (fold, first identity, second one).
PAIRS = [
    (fold, f"P{fold}_{index % 2}", f"P{fold}_{index % 2 if index < 2 else 2}")
    for fold in range(10)
    for index in range(4)
]
GENUINE_FIRST = sorted(PAIRS, key=lambda pair: pair[1] != pair[2])
LFW_LINES = [f"{a}\t1\t2" if a == b else f"{a}\t1\t{b}\t2" for _, a, b in PAIRS]
LFW_NAME = "{0}/{0}_{1:04}.jpg"
TEXT_LISTS = {
    "pairs.txt": (LFW_NAME, "data/lfw", ["10\t2", *LFW_LINES]),
    "pairsDevTest.txt": (LFW_NAME, "data/lfw", ["20", *sorted(LFW_LINES, key=len)]),
    "headerless.txt": (LFW_NAME, "data/lfw", LFW_LINES),
    "named_columns.txt": (LFW_NAME, "data/lfw", ["name\tnr\tname2\tnr2", *LFW_LINES]),
    "xqlfw_pairs.txt": ("{0}/{0}_{1:04}.png", "lists/xqlfw_aligned_112", LFW_LINES),
    "lfw_test_pair.txt": (
        LFW_NAME,
        "data/lfw",
        [f"{a}/{a}_0001.jpg {b}/{b}_0002.jpg {int(a == b)}" for _, a, b in GENUINE_FIRST],
    ),
    "signed.txt": (
        "{0}-{1}.jpg",
        "lists",
        [f"{a}-1.jpg {b}-2.jpg {1 if a == b else -1}" for _, a, b in PAIRS],
    ),
    "pairs_CPLFW.txt": (
        "{0}_{1}.jpg",
        "lists/aligned images",
        [
            f"{name} {int(a == b)}"
            for _, a, b in GENUINE_FIRST
            for name in (f"{a}_1.jpg", f"{b}_2.jpg")
        ],
    ),
    "pairs_CALFW.txt": (
        "{0}_{1:04}.jpg",
        "lists/images",
        [
            f"{name} {(fold + 1) * (a == b)}"
            for fold, a, b in [*GENUINE_FIRST[19::-1], *GENUINE_FIRST[20:]]
            for name in (f"{a}_0001.jpg", f"{b}_0002.jpg")
        ],
    ),
    "pair_SLLFW.txt": (
        LFW_NAME,
        "data/lfw",
        [name for _, a, b in PAIRS for name in (f"{a}/{a}_0001.jpg", f"{b}/{b}_0002.jpg")],
    ),
    "bfw-v0.1.5-datatable.csv": (
        "asian_females/{0}/{1}.jpg",
        "lists/crops",
        [",fold,p1,p2,label,att1,att2"]
        + [
            f"0,{fold},asian_females/{a}/1.jpg,asian_females/{b}/2.jpg,{int(a == b)},AF,AF"
            for fold, a, b in reversed(PAIRS)
        ],
    ),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_images("data/lfw", LFW_NAME)


def create_images(directory, name_format):
    names = (name_format.format(pair[side], side) for pair in PAIRS for side in (1, 2))
    write_files(directory, dict.fromkeys(names, ""))


def write_list(filename, lines, newline="\n"):
    Path("lists").mkdir(exist_ok=True)
    Path("lists", filename).write_bytes((newline.join(lines) + newline).encode())
    return Path("lists", filename)


def read_rows(path, dataset=LFW):
    pairs, records = read_pair_list(path, dataset, Path("data"))
    paths = [tuple(record.path.resolve() for record in pair) for pair in records]
    return sorted(zip(pairs.folds.tolist(), paths, pairs.is_genuine.tolist(), strict=True))


def build_expected_rows(directory, name_format):
    def locate(identity, number):
        return Path(directory, name_format.format(identity, number)).resolve()

    return sorted((fold, (locate(a, 1), locate(b, 2)), a == b) for fold, a, b in PAIRS)


@pytest.mark.parametrize("is_resaved", [False, True])
@pytest.mark.parametrize("filename", TEXT_LISTS)
def test_a_text_list_parses_to_its_pairs_and_folds(filename, is_resaved):
    name_format, directory, lines = TEXT_LISTS[filename]
    create_images(directory, name_format)
    if is_resaved:
        rows = (line.translate(str.maketrans(" \t,/", ";;;\\")) for line in lines)
        lines = ["\ufeffVerification pairs", "", *rows, ";;"]
    path = write_list(filename, lines, "\r\n" if is_resaved else "\n")
    assert read_rows(path) == build_expected_rows(directory, name_format)


def test_the_agedb_protocol_parses_to_its_pairs_and_folds():
    create_images("lists/03_Protocol_Images", "0_{0}_{1}_f.jpg")
    splits = np.empty((10, 1), object)
    for fold in range(10):
        pairs, images = PAIRS[4 * fold : 4 * fold + 4], np.empty((2, 4), object)
        for side, index in np.ndindex(2, 4):
            images[side, index] = {"name": f"0_{pairs[index][side + 1]}_{side + 1}_f", "age": 35}
        splits[fold, 0] = {"pairs": images, "labels": [[1, 1, -1, -1]]}
    savemat(path := Path("lists/04_FINAL_protocol_30_years.mat"), {"splits": splits})
    assert read_rows(path) == build_expected_rows("lists/03_Protocol_Images", "0_{0}_{1}_f.jpg")
    assert get_pair_list_name(path) == "agedb_30"
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match="is damaged"):
        read_rows(path)


def test_rfw_keeps_an_identifier_that_recurs_in_two_races_apart():
    expected = []
    for race in ("African", "Asian", "Caucasian", "Indian"):
        directory, name_format = f"data/rfw/test/data/{race}", "m.{0}/m.{0}_{1:04}.jpg"
        create_images(directory, name_format)
        text = "\n".join(LFW_LINES).replace("P", "m.P")
        write_files("data/rfw/test/txts", {f"{race}/{race}_pairs.txt": text})
        expected += build_expected_rows(directory, name_format)
    path = locate_default_pairs(DatasetConfig("rfw"), Path("data"))
    assert read_rows(path) == sorted(expected)
    assert read_rows(path / "Indian/Indian_pairs.txt") == expected[-40:]
    pairs, _ = read_pair_list(path, LFW, Path("data"))
    assert pairs.attributes["race"] == [first.partition("/")[0] for first, _ in pairs.names]


def test_the_published_lfw_development_list_has_ten_balanced_folds(shared_directory):
    path = shared_directory / "data/lfw_pairs/pairsDevTest.txt"
    rows = ["path,identity"]
    for fields in map(str.split, path.read_text().splitlines()[1:]):
        images = fields[:2], (fields[2] if len(fields) == 4 else fields[0], fields[-1])
        rows += [f"{name}/{name}_{int(number):04}.jpg,{name}" for name, number in images]
    manifest = write_list("lfw.csv", list(dict.fromkeys(rows)))
    pairs, records = read_pair_list(path, DatasetConfig("lfw", str(manifest), "manifest"), Path())
    assert np.bincount(pairs.folds, pairs.is_genuine).tolist() == [50] * 10
    assert [a.identity == b.identity for a, b in records] == pairs.is_genuine.tolist()


@pytest.mark.parametrize(
    ("filename", "edit", "message"),
    [
        ("pairs.txt", lambda lines: lines[:-1], "declares 40 pairs, but 39"),
        ("pairs.txt", lambda lines: [*lines[:-1], "Ann\t1\t2"], "Ann_0001.jpg, which is not in"),
        ("headerless.txt", lambda lines: ["P0_0\t1", *lines], "line 1: expected 'NAME I J'"),
        ("signed.txt", lambda lines: [*lines, "a.jpg b.jpg 2"], "line 41: expected 'PATH1"),
        ("pairs_CPLFW.txt", lambda lines: lines[1:], "odd number"),
        ("pairs_CPLFW.txt", lambda lines: lines[1:-1], "different labels 1 and 0"),
        ("pairs_CALFW.txt", list, "not beside it"),  # LFW has images of the same names.
        ("xqlfw_pairs.txt", list, "not beside it"),
        ("signed.txt", list, "not beside it"),
        ("pairs.txt", lambda lines: [], "not a pair list in a known format"),
    ],
)
def test_a_damaged_list_is_refused_with_its_cause(filename, edit, message):
    with pytest.raises(UserError, match=message):
        read_rows(write_list(filename, edit(TEXT_LISTS[filename][2])))


def test_two_versions_of_the_images_need_a_root():
    name_format, _, lines = TEXT_LISTS["pairs_CPLFW.txt"]
    path = write_list("pairs_CPLFW.txt", lines)
    for directory in ("lists/aligned images", "lists/images"):
        create_images(directory, name_format)
    with pytest.raises(UserError, match="in each of lists/aligned images and lists/images"):
        read_rows(path)
    rows = read_rows(path, DatasetConfig("lfw", "lists/images"))
    assert rows == build_expected_rows("lists/images", name_format)


def test_a_pickled_table_is_never_loaded():
    class Payload:
        def __reduce__(self):
            return open, ("created", "w")

    for filename, message in (("bfw.pkl", "Use the CSV"), ("bfw.bin", "could execute code")):
        Path(filename).write_bytes(pickle.dumps(Payload()))
        with pytest.raises(UserError, match=message):
            read_rows(Path(filename))
    assert not Path("created").exists()


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_bin_of_bytearrays_is_read(protocol):
    images = [b"\xff\xd8", b"\x00\x80"]
    Path("a.bin").write_bytes(pickle.dumps((list(map(bytearray, images)), [True]), protocol))
    assert read_verification_bin(Path("a.bin"))[0] == images
