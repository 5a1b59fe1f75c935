"""The kinds of data, each behind the Tensor protocol."""
