"""Where a snapshot goes: onto the Node, and into metrics."""
