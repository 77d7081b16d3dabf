"""File input and output: tables, downloads and atomic writes."""
