"""A run on disk: its options, inputs, stages, record and summary."""
