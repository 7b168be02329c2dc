"""The modules that hold K3's mathematics."""
