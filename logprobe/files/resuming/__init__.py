"""The output of a run, and the marker with which an interrupted run resumes."""
