"""What is decided without labels: the norms, the reference boxes and the export."""
