name: folder
crop: yunet
obtain: Set dataset.root to a directory with one subdirectory of photos per identity.
