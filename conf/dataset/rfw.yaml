# Racial Faces in-the-Wild (Wang et al. 2019); for research use. An identifier can recur in two races.
name: rfw
pattern: '(?P<identity>(African|Asian|Caucasian|Indian)/[^/]+)/[^/]+_\d{4}\.{image}'
crop: yunet
cropped: false
find_named_face: false
obtain: Request test.tar.gz from its authors and unpack it there, with its directories data and txts.
