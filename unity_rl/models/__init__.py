"""Policies, critics and their parts."""
