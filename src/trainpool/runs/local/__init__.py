"""The folder and the record of a run on this machine."""
