"""The checkpoint folder, on a file system or an object store."""
