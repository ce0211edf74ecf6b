"""Sharing runs through the Hugging Face Hub."""
