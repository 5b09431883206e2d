method: yunet
