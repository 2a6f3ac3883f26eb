"""The typed configuration."""

from dytag_dist.config.loading import load_config, parse_overrides, to_yaml, with_changes
from dytag_dist.config.schema import Config

__all__ = ["Config", "load_config", "parse_overrides", "to_yaml", "with_changes"]
