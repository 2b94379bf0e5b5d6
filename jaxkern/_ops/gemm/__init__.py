"""Matrix products, and the blocks that are built on them."""
