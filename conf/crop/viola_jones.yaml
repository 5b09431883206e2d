method: viola_jones
