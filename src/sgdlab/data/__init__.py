"""Data sets, image directories, splits, and the prepared data of any problem."""
