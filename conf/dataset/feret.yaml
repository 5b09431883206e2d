name: feret
pattern: '(?P<identity>\d{5})_(?P<photo>\d{6}_[a-z]{2}(_[a-z])?)\.{image}'
exclude: '(^|/)(smaller|thumbnails|gray_feret_cd[^/]*)/'
min_images: 20
crop: viola_jones
paper_counts: [4053, 141]
obtain: Color FERET comes by agreement with NIST. Unpack its dvd1 and dvd2 there.
