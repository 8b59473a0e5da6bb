"""From final hidden states to the numbers and tokens that were asked for."""
