"""The tiny pipeline with which `trainpool check` proves a set-up."""
