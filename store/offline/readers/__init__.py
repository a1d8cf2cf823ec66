"""One reader for each format. They decode, and leave joining and checking to the shared layer."""
