"""Melting Pot, through TorchRL's wrapper."""
