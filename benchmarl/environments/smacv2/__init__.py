"""SMACv2, through TorchRL's wrapper."""
