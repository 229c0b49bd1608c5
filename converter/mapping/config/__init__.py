"""Configs: what they hold, and how they are read. PyYAML is imported only to read a file."""

from converter.mapping.config.loading import ConfigSource, load_config
from converter.mapping.config.model import Config, LayerSetting, Rule, Step

__all__ = ["Config", "ConfigSource", "LayerSetting", "Rule", "Step", "load_config"]
