# The test set of TinyFace (Cheng, Zhu and Gong 2018); for identify.
name: tinyface
layout: tinyface
cropped: true
duplicates: keep
find_named_face: false
max_left_out: 0.001
obtain: Set dataset.root to its Testing_Set, with Probe, Gallery_Match and Gallery_Distractor.
