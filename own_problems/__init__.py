"""Your own problems. Editing a file here reruns the problems that use it, and no others."""
