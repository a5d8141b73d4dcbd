"""Calling nsys, for `run`, `profile`, `attach` and `report`. Standard library only."""
