"""The Gymnasium and PettingZoo adapters, the client of a server, and the wire formats.

This package imports only `gyoji.core`, so it needs neither SUMO nor torch.
"""
