"""The node agent: it reads the GPUs, works out who holds them, and publishes both. It only observes."""
