import numpy as np

from faceprobe.inference.labeling_rule import LabeledPhoto, select_named_face, select_references

PORTRAIT = LabeledPhoto("ann", "", has_other_faces=False, is_blurred=False, is_usable=True)


def test_the_references_are_the_first_five_sharp_portraits_by_digest():
    photos = [PORTRAIT._replace(digest=digest) for digest in "gfedcba"]
    photos += [
        PORTRAIT._replace(is_blurred=True),
        PORTRAIT._replace(is_usable=False),
        PORTRAIT._replace(identity="bob"),
        PORTRAIT._replace(has_other_faces=True),
        PORTRAIT._replace(has_other_faces=True, identity="cy"),
    ]
    assert select_references(dict(enumerate(photos))) == {10: [6, 5, 4, 3, 2], 11: []}


def test_one_misfiled_reference_does_not_override_the_others():
    central, other = [0.2, 0.9, 0.9], [0.9, 0.3, 0.3]
    assert select_named_face(np.array([central, other]), 0.55) == 1
    assert select_named_face(np.array([central, [0.9] * 3]), 0.55) == 0
