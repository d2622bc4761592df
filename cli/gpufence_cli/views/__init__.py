"""Views of the cluster, derived from it when asked."""
