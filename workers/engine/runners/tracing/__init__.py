"""Turns a model's own code into programs, by watching it compute one token."""
