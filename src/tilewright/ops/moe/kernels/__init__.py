"""What the MoE layer's kernel backends share."""
