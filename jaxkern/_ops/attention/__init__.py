"""Dense attention, merging two results of it, and ring attention."""
