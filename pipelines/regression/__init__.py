"""A plain torchrun project, which knows nothing of pipelines."""
