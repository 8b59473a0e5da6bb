"""The vision tower, which turns an image into features for the model's layers."""
