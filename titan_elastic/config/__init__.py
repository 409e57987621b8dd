"""Settings: their schema, where they are read from, and the checks on them."""
