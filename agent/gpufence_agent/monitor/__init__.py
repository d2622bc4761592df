"""From one reading of the sources to a snapshot, with its health, findings and energy."""
