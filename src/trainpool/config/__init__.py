"""Read, check and layer config files."""

from trainpool.config.layers import Config, Source, load_config

__all__ = ["Config", "Source", "load_config"]
