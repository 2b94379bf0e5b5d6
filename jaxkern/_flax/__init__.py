"""What the NNX and Linen modules share."""
