"""numba compilation, SIMD types and optimizer updates, shared by the compiled trainers."""
