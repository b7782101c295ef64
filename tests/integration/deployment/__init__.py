"""A package, so that the shared plant stops when the tests of this directory end."""
