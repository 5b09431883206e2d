# AT&T Laboratories Cambridge; Samaria and Harter 1994.
name: att
pattern: '(?P<identity>s\d+)/(?P<photo>\d+)\.{image}'
cropped: true
paper_counts: [400, 40]
download:
  url: https://www.cl.cam.ac.uk/research/dtg/attarchive/pub/data/att_faces.zip
  checksum: sha256:509d763bd2276aa054d260d7f1000e8be212738134f2f83d8ff13bc2adf1c8ec
  filename: att_faces.zip
obtain: Its files look like att_faces/s1/1.pgm. Without dataset.root it downloads itself.
