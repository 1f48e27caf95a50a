"""From what a reader found in the label files to one dataset."""
