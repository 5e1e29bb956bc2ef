"""The results tables, and the statistics that are computed from them."""
