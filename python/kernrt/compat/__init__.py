"""Other libraries' interfaces, over kernrt's ops."""
