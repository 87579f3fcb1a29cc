"""The columns that are kept beside the rows, and the filters on them."""
