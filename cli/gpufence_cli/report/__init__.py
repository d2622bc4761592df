"""`gpufence report`: who used how much, from the agents' metrics in Prometheus."""
