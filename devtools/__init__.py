"""Local clusters, the demo, generators and benchmarks. Not part of the wheel."""
