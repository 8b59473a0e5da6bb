"""One module for each route or dialect: its request, and its reply."""
