"""CUDA devices without a GPU. `tests/simulated_cuda.py` runs a script on them, and docs/development.md has the limits.

A tensor on a simulated GPU is a CPU tensor whose storage carries a `Buffer`. All work is done at once, and then
checked against the rules that a GPU has.
"""
