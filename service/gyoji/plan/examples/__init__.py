"""Example problems, used to test the planners and as templates for new problems."""
