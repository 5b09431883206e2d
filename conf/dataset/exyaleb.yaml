# Georghiades, Belhumeur and Kriegman 2001; Lee, Ho and Kriegman 2005; for research use.
# The paper's count includes the .pgm.bad files, which decode.
name: exyaleb
pattern: '(?P<identity>yaleB\d+)_(?P<photo>P00A[+-]\d+E[+-]\d+)\.{image}(\.bad)?'
cropped: true
paper_counts: [2432, 38]
download:
  url: https://web.archive.org/web/20220127084451id_/http://vision.ucsd.edu/extyaleb/CroppedYaleBZip/CroppedYale.zip
  checksum: sha256:8bbabf3836d077d60626c9ee3c54c2d2851a8d2c15c8b7e13b9bc162e86ea573
  filename: CroppedYale.zip
obtain: Its files look like yaleB01_P00A+000E+00.pgm. Without dataset.root it downloads itself.
