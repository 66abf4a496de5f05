"""Run a pipeline from this machine: walk its graph, and start its tasks."""
