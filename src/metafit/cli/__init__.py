"""The commands: argument parsing and printing, nothing else."""

from metafit.machine import save_address_space

save_address_space()  # before any thread starts; a program that imports `TryOn` is left alone
