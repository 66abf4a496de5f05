# Two replicas of two processes each, all on this machine.
target: local

distributed_training:
  enabled_for_node_names: [train]
  replicas: 2
  nproc_per_node: 2
