"""Devices and the copies between them."""
