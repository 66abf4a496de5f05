"""The ready config files, one for each target."""
