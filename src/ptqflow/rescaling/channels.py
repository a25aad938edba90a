"""Which channels can be rescaled today. A new rule goes here, and version 1 stays as it is."""

from ptqflow.rescaling.v1.channels import ChannelGroup, find_groups

__all__ = ["ChannelGroup", "find_groups"]
