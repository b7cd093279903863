"""One adapter for each host. An adapter says what is running, and holds no rule."""
