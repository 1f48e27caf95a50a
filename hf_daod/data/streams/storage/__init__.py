"""Where a stream's bytes come from: a folder, an archive or the Hub."""
