name: ar
pattern: '(?P<identity>[MWF]-\d{3})-(?P<photo>\d+)\.{image}'
cropped: true
paper_counts: [2600, 100]
obtain: The cropped AR faces come by agreement with their owners. Put M-001-01.bmp and the rest there.
