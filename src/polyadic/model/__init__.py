"""The CP model, its fit report, labels and preprocessing."""
