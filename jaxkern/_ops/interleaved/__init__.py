"""MXNet's operators on packed, time-first projections."""
