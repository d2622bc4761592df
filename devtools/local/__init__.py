"""A real control plane on loopback, with gpufence running beside it as plain processes."""
