"""What happened in a run: the events, and their writer, reader and checker."""
