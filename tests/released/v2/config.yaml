version: 1
parameters: {steps: 3}
vertex:
  project: the-project
  region: europe-west4
  pipeline_root: gs://the-project-pipelines
kubeflow:
  host: ${KFP_HOST:-http://localhost:8080}
ssh:
  hostfile: hosts.txt
distributed_training:
  enabled_for_node_names: [train, script]
  replicas: 2
  launcher: direct
  env: {MODE: $fast}
  max_restarts: 1
  join_timeout: 10m
  hang_timeout: 20m
  timeout: 1h
  grace_period: 20s
  tasks:
    script: {replicas: 1, nproc_per_node: 2}
