"""User-defined optimizers. Editing a file here reruns only the optimizers that import it."""
