"""Every use of another library's private interface, in one file for each library."""
