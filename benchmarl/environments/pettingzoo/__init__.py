"""PettingZoo, and MaMuJoCo, which has its interface."""
