# InsightFace's training sets, such as CASIA-WebFace, MS1MV3 and Glint360K.
name: recordio
layout: recordio
crop: yunet  # for other input photos; this data set's images are already aligned that way
obtain: Set dataset.root to the directory that contains train.rec and train.idx.
