"""The experiments of bsuite (Osband et al. 2020), with its own environments and episode budgets."""
