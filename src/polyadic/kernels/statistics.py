"""Constants of robust statistics."""

#: The standard deviation of a normal variable over its median absolute deviation (MAD).
MAD_TO_SIGMA = 1.4826
