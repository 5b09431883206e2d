name: pasc
pattern: '(?P<identity>\d{5})d(?P<photo>\d+)\.{image}'
crop: viola_jones
cropped: false
paper_counts: [8718, 293]
obtain: PaSC comes by agreement with its owners. Put its still images, such as 06262d214.jpg, there.
