"""Renders an evaluated run as HTML, JSON, JUnit XML, CSV and console output."""
