"""Readers for spreadsheets and historian exports. Requires the extra `files`."""
