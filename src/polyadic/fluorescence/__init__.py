"""Fluorescence excitation-emission matrices (EEMs): corrections, scatter and intensities."""
