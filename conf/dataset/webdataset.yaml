# Tar shards of aligned faces, gzipped or not, as a source for `faceprobe pack`.
name: webdataset
layout: webdataset
obtain: Set dataset.root to a .tar or .tar.gz shard, or to a directory of shards.
