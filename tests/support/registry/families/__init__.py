"""One module a family, each with a list `ENTRIES`. The registry finds them by itself."""
