"""HTML pages, tables and console summaries. They are built from stored artifacts alone."""
