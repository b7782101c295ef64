"""The public data sets: their catalogue, readers and downloader."""
