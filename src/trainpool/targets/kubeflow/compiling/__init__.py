"""Check a task for Kubeflow, and build its steps and manifests. Nothing here needs a network."""
