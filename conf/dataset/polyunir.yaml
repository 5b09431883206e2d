# Its layout is not published: this reads one directory per identity, unless dataset.pattern is set.
name: polyunir
crop: viola_jones
queries_per_person: 3
paper_counts: [38981, 335]
obtain: >-
  PolyU-NIR comes by agreement with its owners. Put it there, one directory per identity, or
  set dataset.pattern.
