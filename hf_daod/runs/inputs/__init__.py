"""What a run is given: opening it, checking it, and noticing when it changes."""
