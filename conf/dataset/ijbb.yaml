# IARPA Janus Benchmark B, in InsightFace's packaging; for verify and identify.
name: ijbb
layout: ijb
pooling_weights: [magnitude, detector_score]
max_left_out: 0.001
find_named_face: false
obtain: Set dataset.root to the directory IJBB of InsightFace's packaging, with meta and loose_crop.
