"""One narrow GPU interface with two implementations: NVML in a child process, and a simulator."""
