"""A real control plane, with stand-ins for the kubelet, two controllers and KFP's backend."""
