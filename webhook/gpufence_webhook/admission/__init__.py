"""Answering the API server's reviews. This runs on every replica."""
