"""Face search in a gallery: an SQLite file of the face embeddings in directories of photos."""
