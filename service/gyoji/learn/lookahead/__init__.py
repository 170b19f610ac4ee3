"""`graph-lookahead`: one policy for any network of signals."""
