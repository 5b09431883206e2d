name: manifest
layout: manifest
crop: yunet
obtain: Set dataset.root to a CSV file with the columns path and identity.
