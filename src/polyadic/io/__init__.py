"""Files to arrays, and models to files."""
