# Celebrities in Frontal-Profile (Sengupta et al. 2016); for research use.
name: cfp
pattern: '(?P<identity>\d{3})/(frontal|profile)/\d+\.{image}'
cropped: true
paper_counts: [7000, 500]
obtain: Unpack cfp-dataset.zip there, with its directories Data and Protocol.
