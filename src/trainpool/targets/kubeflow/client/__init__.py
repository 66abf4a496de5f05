"""Submit, follow and schedule runs through the API of Kubeflow Pipelines."""
