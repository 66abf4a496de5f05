# The task becomes a training job on Kubernetes. `plan` and `compile` need no cluster.
target: kubeflow

kubeflow:
  # kubectl port-forward -n kubeflow svc/ml-pipeline-ui 8080:80
  host: ${KFP_HOST:-http://localhost:8080}
  # On a multi-user install, also set `namespace`, and `token_env` or `cookie_env`.

distributed_training:
  enabled_for_node_names: [train]
  replicas: 2
  nproc_per_node: 2
  # For GPUs, add accelerator_count, and set nproc_per_node to auto.
  primary_pool:
    cpu: 2
    memory: 4Gi
