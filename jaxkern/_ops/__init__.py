"""The public functions: each checks its arguments and declares its operation."""
