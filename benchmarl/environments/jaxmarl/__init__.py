"""SMAX and Overcooked, from JaxMARL."""
