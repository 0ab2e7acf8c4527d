"""Every private API of another library that this package uses, with one module for each library."""
