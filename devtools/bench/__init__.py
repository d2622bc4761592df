"""`make bench`: figures from one run on one machine, each beside its target."""
