"""The command-line interface. A command parses its options, calls the library and prints."""
