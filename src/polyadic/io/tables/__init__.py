"""Parsers for delimited text, spreadsheets and Parquet: headers, labels, numbers and dates."""
