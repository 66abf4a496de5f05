# The task runs on your own machines, one replica on each. The other tasks run here.
target: ssh

ssh:
  # One [user@]host[:port] [slots=N] a line. The path is relative to this file.
  hostfile: ${HOSTFILE:-hosts.txt}
  # The interpreter that has torch on the hosts.
  python: python3

distributed_training:
  enabled_for_node_names: [train]
  replicas: 2
