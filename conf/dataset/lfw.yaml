# Huang, Ramesh, Berg and Learned-Miller 2007.
name: lfw
pattern: '(?P<identity>[^/]+)_(?P<photo>\d{4})\.{image}'
min_images: 20
crop: viola_jones
cropped: false
paper_counts: [2984, 62]
download:
  url: https://ndownloader.figshare.com/files/5976018
  checksum: sha256:055f7d9c632d7370e6fb4afc7468d40f970c34a80d4c6f50ffec63f5a8d536c0
  filename: lfw.tgz
obtain: Its files look like lfw/Name/Name_0001.jpg. Without dataset.root it downloads itself.
