"""Configs: what they hold, and how they are read. PyYAML is imported only to read a file."""

from converter.mapping.config.loading import ConfigSource, load_config
from converter.mapping.config.model import Config, ConfigOp, LayerSetting, Rule

__all__ = ["Config", "ConfigOp", "ConfigSource", "LayerSetting", "Rule", "load_config"]
