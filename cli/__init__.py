"""The `warmturn` command, and the supervisor of a local deployment."""
