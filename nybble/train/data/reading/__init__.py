"""Finds a source's files and streams their records, whatever their format and compression."""
