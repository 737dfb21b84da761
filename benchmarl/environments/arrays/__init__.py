"""Simulators that write into arrays, as TorchRL environments and as tasks."""
