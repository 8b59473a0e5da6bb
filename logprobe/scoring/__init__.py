"""Turns texts, conversations and choices into requests, and the replies into results."""
