"""`padding_mask`: work that treats tokens apart runs on the real tokens only."""
