"""Cross entropy, of logits or straight from the last layer."""
