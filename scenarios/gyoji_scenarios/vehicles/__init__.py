"""The components shared by the scenarios with automated vehicles (AVs)."""
