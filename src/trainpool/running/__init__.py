"""Run a pipeline from this machine. `kfp.local` walks the graph; the tasks are started here."""

from trainpool.running.runner import run_pipeline

__all__ = ["run_pipeline"]
