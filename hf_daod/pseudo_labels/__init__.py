"""Where the boxes that a student learns come from."""
