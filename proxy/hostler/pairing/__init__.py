"""Pairing: what two machines store about each other, and how they find each other.

The machine on which `hostler pair` is run is the *host*, and offers its models. The one that joins is its *guest*. The
host has a self-signed certificate, which the guest knows by the fingerprint in the token. The token's secret buys one
key, which the guest sends with each request inside TLS.
"""
