"""The run loop, what feeds it, and the folder that it keeps."""
