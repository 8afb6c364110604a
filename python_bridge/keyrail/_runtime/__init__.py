"""Plugins, devices, streams and operators, as the runtime offers them."""
