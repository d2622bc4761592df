"""What users store and rely on: the resources' specs and statuses, and the names of labels and annotations."""
