"""Read, check and layer config files."""
