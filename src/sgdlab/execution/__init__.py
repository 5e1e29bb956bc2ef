"""The run store, and the local, GPU and Dask workers that fill it."""
