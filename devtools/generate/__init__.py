"""Files that are made from the source: `make generate` writes them, and a test fails if they drift."""
