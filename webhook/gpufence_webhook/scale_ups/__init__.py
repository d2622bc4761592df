"""What admission leaves to be done after a scale-up."""
