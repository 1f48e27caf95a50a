"""The files below a dataset's folder: listing, reading and accounting for them."""
